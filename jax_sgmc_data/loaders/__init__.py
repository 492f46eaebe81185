"""Loaders: how rows reach compiled code, and where a chain stands.

Start with `Loader.get_batch` in `loader.py`. A loader is one `Plan` (`plan.py`: which rows, where
they go, and which maps follow) and one `Store` (`store.py`: how the rows arrive). `device.py` has
the store that gathers, and `host.py` the one that calls the host, where `reader.py` answers.
`loops.py` has the compiled loops over any plan and store, `driver.py` runs them from Python, and
`sizes.py` decides how many batches move at once.
"""
