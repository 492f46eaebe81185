"""Data frames, Arrow streams and Parquet files.

Both kinds are a `ColumnCatalog`: named columns, in groups of rows that are read as Arrow arrays. A
`Layout` applies `fields` and `missing` to a catalog, and decodes a group into NumPy arrays. Start
with `catalog.py` and `layout.py`. `frames.py` then decodes a table in memory at once, and
`parquet.py` leaves the files on disk, as `Chunked`.
"""
