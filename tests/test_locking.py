import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_sgmc_data.base.locking import folder_lock
from tests.support import start_python


def test_writers_take_turns_and_leave_no_file(tmp_path):
    count = tmp_path / "count"
    count.write_text("0")

    def add(_):
        with folder_lock(tmp_path, wait=True):
            count.write_text(str(int(count.read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(1000)))
    assert (count.read_text(), os.listdir(tmp_path)) == ("1000", ["count"])


def test_a_lock_keeps_other_processes_out_until_its_holder_is_killed(tmp_path):
    holder = """
        import time
        from jax_sgmc_data.base.locking import folder_lock
        with folder_lock(sys.argv[1], wait=False):
            try:  # A refused attempt of its own must not free the lock.
                folder_lock(sys.argv[1], wait=False).__enter__()
            except BlockingIOError:
                print("held", flush=True)
                time.sleep(600)
    """
    with start_python(holder, tmp_path) as process:
        try:
            assert process.stdout.readline() == "held\n"
            with pytest.raises(BlockingIOError), folder_lock(tmp_path, wait=False):
                pass
        finally:
            process.kill()
    with folder_lock(tmp_path, wait=False) as locked:
        assert locked
