"""A run's folder: its format, what it refuses, and what it survives."""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.base import replacing
from jax_sgmc_data.base.locking import folder_lock
from jax_sgmc_data.inference import run_folder
from tests.inference.runs import ROWS, contents, langevin, start
from tests.support import ROOT, Counting, assert_same, finish, start_python

OPTIONS = {"seed": 1, "chains": 2, "burn_in": 2, "thin": 2}


@pytest.fixture(scope="module")
def loader():
    return jsd.DeviceLoader(ROWS, 4)


def sample(loader, path, steps=10, step=langevin, carry=None, **options):
    carry = start(2) if carry is None else carry
    return jsd.run(loader, step, carry, path, steps=steps, **{**OPTIONS, **options})


def fixture_run(path, steps, rows=range(10), first=0):
    """The call that wrote the fixtures, with 7 steps. It uses nothing that JAX may change."""

    def step(carry, batch, info, key):
        total = carry["total"] + batch.sum()
        output = {"rows": batch, "key": key, "more": [total.astype(jnp.bfloat16), None]}
        return {"total": total, "key": carry["key"]}, output

    keys = jax.random.wrap_key_data(np.uint32([[1, 2], [3, 4]]))
    carry = {"total": np.full(2, first, np.int32), "key": keys}
    return jsd.run(jsd.DeviceLoader(np.array(rows), 2), step, carry, path, steps=steps, **OPTIONS)


@pytest.fixture(params=[1, 2])
def stored(request, tmp_path):
    return shutil.copytree(ROOT / f"tests/fixtures/run_v{request.param}", tmp_path / "old")


def test_a_folder_of_each_version_opens(stored):
    run = jsd.open_run(stored)
    assert run.steps == 7
    assert run.samples["rows"].tolist() == [[[1, 8], [8, 2]], [[0, 3], [8, 9]]]
    assert run.samples["key"][1, 1].tolist() == [1440450120, 3384841237]
    assert run.samples["more"][0].dtype == jnp.bfloat16
    assert run.samples["more"][0].tolist() == [[35.0, 55.0], [39.0, 62.0]]
    assert run.carry["total"].tolist() == [67, 70]
    assert jax.random.key_data(run.carry["key"]).tolist() == [[1, 2], [3, 4]]


def test_a_folder_of_each_version_goes_on_as_a_new_run_does(stored, tmp_path):
    old = fixture_run(stored, 12)
    new = fixture_run(tmp_path / "new", 12)
    assert_same((old.samples, old.carry["total"]), (new.samples, new.carry["total"]))
    for name in ("samples/0.npy", "samples/1.npy", "samples/2.npy"):
        assert (tmp_path / "old" / name).read_bytes() == (tmp_path / "new" / name).read_bytes()


def test_a_folder_of_each_version_knows_its_data_and_from_then_on_its_carry(stored):
    with pytest.raises(ValueError, match=r"another dataset.*other values"):
        fixture_run(stored, 12, rows=range(1, 11))
    fixture_run(stored, 12)
    with pytest.raises(ValueError, match="another first carry"):
        fixture_run(stored, 14, first=1)


def test_numpy_alone_reads_every_file(loader, tmp_path):
    run = sample(loader, tmp_path)
    names = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*"))
    assert names == ["checkpoint.npz", "run.json", "samples/0.npy", "samples/1.npy"]
    arrays = json.loads((tmp_path / "run.json").read_text())["output"]["children"]
    for number, array in enumerate(arrays):
        draws = np.load(tmp_path / f"samples/{number}.npy", allow_pickle=False)
        assert_same(draws.swapaxes(0, 1), run.samples[array["array"]])
    with np.load(tmp_path / "checkpoint.npz", allow_pickle=False) as saved:
        assert set(saved) == {"steps", "not_finite", "carry_0", "recipe", "checksums"}
        found = [saved[name] for name in ("steps", "not_finite", "carry_0")]
        assert_same(found, [10, np.array([-1, -1]), run.carry])
        assert json.loads(saved["recipe"].tobytes())


def other_output(*arguments):
    return langevin(*arguments)[0], {"position": 0.0, "rows": 0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"seed": 2}, "another seed"),
        (lambda: {"chains": 3, "carry": start(3)}, "chains=2, not 3"),
        (lambda: {"chains": None, "carry": start()}, "chains=2, not None"),
        (lambda: {"burn_in": 3, "thin": 1}, "burn_in=2, not 3, and thin=2, not 1"),
        (lambda: {"count": 1}, "count=None, not 1"),
        (lambda: {"carry": np.zeros((2, 4))}, r"the carry is float32\[2, 3\], not float32\[2, 4\]"),
        (lambda: {"carry": {"x": start(2)}}, "another structure of the carry"),
        (lambda: {"step": other_output}, r"output 'position' is float32\[2, 3\], not float32\[2\]"),
        (lambda: {"loader": jsd.DeviceLoader(ROWS, 5)}, "batch_size=4, not 5"),
        (lambda: {"loader": jsd.DeviceLoader(ROWS[1:], 4)}, "row_count=37, not 36"),
        (lambda: {"loader": jsd.DeviceLoader(ROWS[:, :2], 4)}, r"the batch is float32\[4, 3\]"),
        (lambda: {"loader": jsd.DeviceLoader(ROWS, 4, order=jsd.Replacement())}, "another order"),
        (lambda: {"loader": jsd.DeviceLoader(jsd.from_arrays(ROWS).shuffle(0), 4)}, "other views"),
        (lambda: {"loader": jsd.DeviceLoader(ROWS + 0.01, 4)}, "another dataset.*other values"),
    ],
)
def test_a_call_that_does_not_match_changes_nothing(loader, tmp_path, change, message):
    sample(loader, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        sample(**{"loader": loader, **change()}, path=tmp_path, steps=20)
    assert contents(tmp_path) == before


def test_a_change_in_any_one_column_is_noticed(tmp_path):
    rows = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    sample(jsd.DeviceLoader(rows, 62), tmp_path)
    for factors in 1 + np.eye(3, dtype=np.float32):
        with pytest.raises(ValueError, match="another dataset"):
            sample(jsd.DeviceLoader(rows * factors, 62), tmp_path, steps=20)
    rounded = jsd.DeviceLoader(np.nextafter(rows, np.float32(9)), 62)
    assert sample(rounded, tmp_path, steps=20).steps == 20


def rare_labels(seed):
    return np.random.default_rng(seed).random(2000) < 0.01


NOISE = np.random.default_rng(0).normal(size=(2000, 5)).astype(np.float32)
UNLIKE_SCALES = NOISE + np.float32([1e5, 1e5, 1e5, 0, 0])
WITH_GAPS = np.where(NOISE > 0, NOISE, np.nan)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (UNLIKE_SCALES, UNLIKE_SCALES * np.float32([1, 1, 1, 1, 2])),
        *((rare_labels(seed), rare_labels(seed + 1)) for seed in (0, 2, 4)),
        (WITH_GAPS, np.nan_to_num(WITH_GAPS)),
        (NOISE * np.complex64(1 + 1j), NOISE * np.complex64(1 - 1j)),
    ],
)
def test_other_data_that_looks_much_the_same_is_noticed(tmp_path, first, second):
    def go_on(rows, steps):
        return jsd.run(
            jsd.DeviceLoader(rows, 32), lambda *_: (None, 0), None, tmp_path, steps=steps
        )

    go_on(first, 2)
    with pytest.raises(ValueError, match="another dataset"):
        go_on(second, 4)
    assert go_on(first, 4).steps == 4


def test_numbers_as_keys_stay_numbers(loader, tmp_path):
    jsd.run(loader, lambda *_: (None, {0.05: 1, 0.95: 2}), None, tmp_path, steps=1)
    assert_same(jsd.open_run(tmp_path).samples, {0.05: np.int32([1]), 0.95: np.int32([2])})


def test_the_same_rows_may_come_from_other_storage(loader, tmp_path):
    sample(loader, tmp_path / "run")
    np.save(tmp_path / "rows.npy", ROWS.astype(np.float64))
    moved = sample(jsd.HostLoader(jsd.from_npy(tmp_path / "rows.npy"), 4), tmp_path / "run", 20)
    assert_same(moved.samples["rows"], sample(loader, tmp_path / "whole", 20).samples["rows"])


@pytest.mark.parametrize("name", ["notes.txt", "checkpoint.npz", "run.json", "samples/0.npy"])
def test_a_folder_that_holds_something_else_is_left_alone(loader, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    message = f"not the folder of a run: it holds {name.partition('/')[0]}"
    with pytest.raises(ValueError, match=message):
        sample(loader, tmp_path)
    with pytest.raises(ValueError, match=message):
        jsd.open_run(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        sample(loader, tmp_path / name)
    assert contents(tmp_path) == before


def test_opening_nothing_makes_nothing(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="there is no run"):
            jsd.open_run(path)
    assert not list(tmp_path.iterdir())


def edit(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


def end_in_zeros(path):
    path.write_bytes(path.read_bytes()[:-12] + bytes(12))


def from_another_run(path):
    with tempfile.TemporaryDirectory() as other:
        sample(jsd.DeviceLoader(ROWS, 4), other, seed=2)
        shutil.copy(next(Path(other).rglob(path.name)), path)


def shorten(path):
    path.write_bytes(path.read_bytes()[:-5])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("samples/1.npy", shorten, "samples/1.npy is truncated"),
        ("samples/0.npy", lambda path: path.unlink(), "samples/0.npy is missing"),
        ("samples/0.npy", edit(b"<f4", b"<i4"), "samples/0.npy has another header"),
        ("checkpoint.npz", shorten, "checkpoint.npz cannot be read"),
        ("checkpoint.npz", edit(b"\xff" * 16, b"\0" * 16), "checkpoint.npz cannot be read"),
        ("checkpoint.npz", lambda path: path.unlink(), "samples, but no checkpoint.npz"),
        ("run.json", shorten, "run.json is damaged"),
        ("run.json", edit(b'"thin"', b'"thyn"'), "run.json cannot be read"),
        ("run.json", edit(b'_run": 2', b'_run": 3'), "version 3.*Upgrade"),
        ("samples/0.npy", end_in_zeros, "samples/0.npy does not hold the draws"),
        ("samples/0.npy", from_another_run, "samples/0.npy does not hold the draws"),
        ("checkpoint.npz", from_another_run, "does not hold the draws"),
    ],
)
def test_damage_is_named_and_not_written_over(loader, tmp_path, name, damage, message):
    sample(loader, tmp_path)
    damage(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        jsd.open_run(tmp_path)
    with pytest.raises(ValueError, match=message):
        sample(loader, tmp_path, 20)
    assert contents(tmp_path) == before
    assert sample(loader, tmp_path, 4, overwrite=True).steps == jsd.open_run(tmp_path).steps == 4


def test_opening_a_large_run_reads_little_and_still_sees_an_unfinished_copy(loader, tmp_path):
    jsd.run(loader, lambda *_: (None, jnp.ones(2**16)), None, tmp_path, steps=256)
    before = bytes_read()
    assert jsd.open_run(tmp_path).samples.nbytes == 2**26
    assert bytes_read() - before < 2**23
    with open(tmp_path / "samples/0.npy", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    with pytest.raises(ValueError, match="is damaged"):
        jsd.open_run(tmp_path)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_overwriting_starts_afresh_and_removes_only_the_runs_own_files(loader, tmp_path):
    old = sample(loader, tmp_path / "run", 20)
    kept = np.array(old.samples["position"])
    mine = [tmp_path / "run" / name for name in ("notes.txt", "samples/mine.npy")]
    for path in mine:
        path.write_text("precious")
    with pytest.raises(TypeError, match="must return"):
        sample(loader, tmp_path / "run", step=lambda *_: None, overwrite=True)
    assert jsd.open_run(tmp_path / "run").steps == 20
    new = sample(loader, tmp_path / "run", 6, lambda x, *_: (x + 1, x), overwrite=True)
    assert new.samples[0, :, 0].tolist() == [3, 5]
    assert sorted(os.listdir(tmp_path / "run/samples")) == ["0.npy", "mine.npy"]
    assert [path.read_text() for path in mine] == ["precious"] * 2
    assert_same(old.samples["position"], kept)
    with pytest.raises(ValueError, match="not the folder of a run"):
        sample(loader, tmp_path, overwrite=True)


@pytest.mark.parametrize("name", [".ipynb_checkpoints/a", ".gitkeep", "Thumbs.db"])
def test_a_folder_with_only_litter_is_empty(loader, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    assert sample(loader, tmp_path).steps == 10


def test_each_new_name_is_synced_with_its_folder(loader, tmp_path, monkeypatch):
    synced, fsync = {}, os.fsync

    def record(descriptor):
        fsync(descriptor)
        if (path := Path(os.readlink(f"/proc/self/fd/{descriptor}"))).is_dir():
            synced[path] = {x.name: x.stat().st_ino for x in path.iterdir() if x.name != ".lock"}

    monkeypatch.setattr(os, "fsync", record)
    sample(loader, tmp_path / "a/b")
    for path in tmp_path.rglob("*"):
        assert synced[path.parent][path.name] == path.stat().st_ino


@pytest.mark.parametrize("removal", [shutil.rmtree, lambda path: path.rename(f"{path} moved")])
def test_a_job_whose_folder_was_replaced_fails_and_leaves_the_new_run(loader, tmp_path, removal):
    folder, found = tmp_path / "run", []

    class Replacing(Counting):
        def read(self, indices):
            if not found and (folder / "checkpoint.npz").exists():
                removal(folder)
                shutil.copytree(tmp_path / "new", folder)
                (folder / ".lock").touch()
                found.append(contents(folder))
            return indices

    jsd.run(loader, lambda *_: (None, 7), None, tmp_path / "new", steps=3)
    old = jsd.HostLoader(Replacing(10), 2, cached_batches=1, prefetch=0)
    with pytest.raises(RuntimeError, match="was removed, moved or replaced"):
        jsd.run(old, lambda *_: (None, 1), None, folder, steps=100)
    assert [contents(folder)] == found


@pytest.mark.parametrize("url", ["s3://bucket/x", Path("gs://bucket/x"), "simplecache::s3://b/x"])
def test_nothing_is_stored_at_a_url(loader, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for store in (
        lambda: sample(loader, url),
        lambda: jsd.open_run(url),
        lambda: loader.save_state(loader.init_state(0), url),
        lambda: jsd.from_arrays(ROWS).cache(url),
        lambda: jsd.streams.from_iterable(ROWS).cache(url),
        lambda: jsd.load("mnist", data_dir=url),
    ):
        with pytest.raises(ValueError, match="is a URL"):
            store()
    assert not os.listdir()


def test_a_second_writer_in_this_process_is_refused(loader, tmp_path):
    sample(loader, tmp_path)
    before = contents(tmp_path)
    with folder_lock(tmp_path, wait=False), pytest.raises(BlockingIOError, match="is writing"):
        sample(loader, tmp_path, 20)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("steps_before", [None, 4])
def test_a_writer_that_came_and_went_during_the_trace_is_noticed(loader, tmp_path, steps_before):
    def overtaken(*arguments):
        shutil.copytree(tmp_path / "other", tmp_path / "run", dirs_exist_ok=True)
        return langevin(*arguments)

    sample(loader, tmp_path / "other", 30)
    if steps_before:
        sample(loader, tmp_path / "run", steps_before)
    with pytest.raises(BlockingIOError, match="is writing"):
        sample(loader, tmp_path / "run", 20, overtaken)
    assert jsd.open_run(tmp_path / "run").steps == 30


def test_a_kill_between_any_two_lines_of_the_writer_loses_no_checkpoint(loader, tmp_path):
    """It copies the folder whenever a line has changed it, and goes on from each copy."""
    folder, copies = tmp_path / "run", {}
    watched = {run_folder.__file__, replacing.__file__}

    def after_line(frame, event, argument):
        files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
        state = tuple((path.relative_to(folder), path.read_bytes()) for path in sorted(files))
        if state and state not in copies:
            copy = tmp_path / f"copy {len(copies)}"
            copies[state] = shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(".lock"))
        return after_line

    whole = sample(loader, tmp_path / "whole", 14)
    earlier = sys.gettrace()
    sys.settrace(lambda frame, *_: after_line if frame.f_code.co_filename in watched else None)
    try:
        for steps in (5, 10):
            sample(loader, folder, steps)
    finally:
        sys.settrace(earlier)
    found = []
    for copy in copies.values():
        with contextlib.suppress(FileNotFoundError):
            left = jsd.open_run(copy)
            found.append(left.steps)
            draws = max(0, left.steps - 2) // 2
            assert_same(left.samples, jax.tree.map(lambda x, n=draws: x[:, :n], whole.samples))
        resumed = sample(loader, copy, 14)
        assert_same((resumed.samples, resumed.carry), (whole.samples, whole.carry))
        assert_same(np.load(copy / "samples/1.npy").swapaxes(0, 1), whole.samples["rows"])
        assert not list(copy.glob("*.partial"))
    assert len(copies) > len(found) > 15
    assert found == sorted(found)
    assert set(found) == {0, 5, 10}


WRITER = """
import os
os.environ.pop("XLA_FLAGS", None)  # With all of the optimisations that could change a rounding.
from tests.inference.runs import *
path, steps, seconds, most_bytes = sys.argv[1], *map(int, sys.argv[2:])
if most_bytes:  # Writes past it fail, as on a full disk.
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
loader = jsd.HostLoader(ROWS, 4)
options = {"steps": steps, "chains": 2, "thin": 50, "checkpoint_seconds": seconds}
jsd.run(loader, langevin, start(2), path, **options)
"""


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline and process.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            if condition():
                return
        time.sleep(0.01)
    process.kill()
    pytest.fail(finish(process)[1])


@pytest.mark.slow
def test_a_run_survives_a_full_disk_a_kill_ctrl_c_and_sigterm(tmp_path):
    """One run for all four, since starting the processes takes most of the time."""
    path, seen = tmp_path / "run", []

    def go_on(path, steps):
        loader = jsd.HostLoader(ROWS, 4)
        return jsd.run(loader, langevin, start(2), path, steps=steps, chains=2, thin=50)

    def is_read_at_three_checkpoints():
        seen.append(jsd.open_run(path))
        return len({run.steps for run in seen}) > 3

    errors = finish(start_python(WRITER, path, 10**12, 0, 5001))[1]
    seen.append(jsd.open_run(path))
    assert "File too large" in errors
    assert f"is safe up to step {seen[0].steps}." in errors
    assert seen[0].steps > 0

    process = start_python(WRITER, path, 10**12, 0, 0)
    try:
        wait_until(is_read_at_three_checkpoints, process)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(BlockingIOError, match="another process or thread is writing"):
            go_on(path, 10**12)
    finally:
        process.kill()
        finish(process)

    killed_at, size = jsd.open_run(path).steps, (path / "samples/0.npy").stat().st_size
    process = start_python(WRITER, path, 10**12, 3600, 0)
    wait_until(lambda: (path / "samples/0.npy").stat().st_size > size + 2000, process)
    process.send_signal(signal.SIGINT)
    assert finish(process)[1].splitlines()[-1] == "KeyboardInterrupt"
    interrupted_at, size = jsd.open_run(path).steps, (path / "samples/0.npy").stat().st_size
    assert interrupted_at > killed_at  # Ctrl-C wrote a checkpoint.

    process = start_python(WRITER, path, 10**12, 3600, 0)
    wait_until(lambda: (path / "samples/0.npy").stat().st_size > size + 2000, process)
    process.terminate()
    assert (finish(process)[1], process.returncode) == ("", -signal.SIGTERM)
    steps = jsd.open_run(path).steps
    assert steps > interrupted_at

    assert finish(start_python(WRITER, tmp_path / "whole", steps, 3600, 0))[1] == ""
    broken, whole = jsd.open_run(path), jsd.open_run(tmp_path / "whole")
    assert_same((broken.samples, broken.carry), (whole.samples, whole.carry))
    for run in seen:
        draws = whole.samples["position"][:, : run.steps // 50]
        assert_same(run.samples["position"], draws)
