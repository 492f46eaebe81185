"""Loaders: how rows reach compiled code, and where a chain stands."""
