"""Sources: what is in these rows? NumPy in and out; nothing here knows of orders or batches."""
