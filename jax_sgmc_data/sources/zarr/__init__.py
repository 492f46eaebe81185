"""Zarr stores: what they hold, and decoding their chunks.

Start with `catalog.py`. It opens the stores (`stores.py`), and makes a column of each array
(`arrays.py`).
"""
