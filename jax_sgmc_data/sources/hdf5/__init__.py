"""HDF5 files: finding their fields, and reading each dataset by the fastest safe way."""
