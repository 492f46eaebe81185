"""What the command line knows of each format, beyond its catalogue.

Start with `format.py`, which makes a `Survey` of any format's entries. `detection.py` lists the
formats and tells them apart. Each other file has what is particular to one or two of them.
"""
