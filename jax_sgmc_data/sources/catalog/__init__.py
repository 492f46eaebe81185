"""What all formats share. A format says what it holds and how to read it, and nothing else.

Start with `entries.py`, which has the `Catalog` that a format implements. `assembly.py` makes one
table of the catalogues of several files: `selection.py` picks the fields, and `agreement.py` lines
them up. `tree.py` is the catalogue of HDF5 and Zarr, for which `conventions.py` knows how other
programs lay out their arrays, and `meaning.py` what they mean by the numbers.
"""
