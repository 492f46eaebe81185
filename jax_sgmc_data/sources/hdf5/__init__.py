"""HDF5 files: what they hold, and reading each dataset by the fastest safe way.

Start with `table.py`. It opens the files (`handles.py`), and each one's catalogue (`catalog.py`)
makes a column of each dataset (`fields.py`).

- A column's reader (`readers.py`) relies on where the bytes lie (`geometry.py`) and on undoing
  their compression (`filters.py`). `gaps.py` finds what a virtual dataset leaves uncovered.
- `groups.py` joins the groups of a file into the columns of `joined.py`. Most of them are read by
  `scattered.py`.
"""
