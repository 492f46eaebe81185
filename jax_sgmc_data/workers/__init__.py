"""Worker processes, for streams and host maps. Nothing here knows what the work is."""
