import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.cli import bench
from jax_sgmc_data.cli.advice import Setting
from jax_sgmc_data.cli.bench import best
from jax_sgmc_data.cli.trial import run_trials
from tests.support import draw


def test_a_small_file_is_timed_on_both_loaders_and_plotted(cli, paste, tmp_path):
    np.save("x.npy", x := np.arange(4000, dtype=np.float32).reshape(1000, 4))
    report = cli.report("bench x.npy --seconds=0.02 --batch_size=10 --plot=speed.svg")
    assert list(report) == ["files", "rows", "batch_size", "left_out", "trials", "notes", "code"]
    trials = report["trials"]
    figures = ["rows_per_second", "first_call_seconds", "peak_bytes"]
    assert list(trials[0]) == ["loader", "order", "cached_batches", *figures, "chosen"]
    assert [trial["loader"] for trial in trials] == ["HostLoader"] * 3 + ["DeviceLoader"]
    assert [trial["cached_batches"] for trial in trials] == [1024, 128, 4096, None]
    assert all(trial[figure] > 0 for trial in trials for figure in figures)
    assert trials[1]["peak_bytes"] < trials[2]["peak_bytes"]
    assert trials[3]["peak_bytes"] == x.nbytes
    (chosen,) = (trial for trial in trials if trial["chosen"])
    with paste(report["code"])["loader"] as loader:
        assert type(loader).__name__ == chosen["loader"]
        batches, info = draw(loader, 2)
    np.testing.assert_array_equal(batches, x[info.index].reshape(2, 10, 4))
    assert (tmp_path / "speed.svg").read_text().count("<!-- Shuffle() -->") == 4


def test_when_nothing_finishes_in_time_the_layout_decides(cli, write, paste, monkeypatch):
    monkeypatch.setattr(bench, "_ALLOWANCE_SECONDS", 0)
    write(
        "data.h5", {"x": np.zeros((160_000, 64), np.float32)}, chunks=(500, 64), compression="gzip"
    )
    text = cli.text("bench data.h5 --seconds=0.001 --memory_limit=1MiB")
    assert "HostLoader Shuffle() 1 too slow" in " ".join(text.split())
    assert "No setting could be timed" in text
    assert "order=jsd.BlockShuffle(500, window=" in text
    assert len(paste(text[text.index("import ") :])["data"]) == 160_000


def test_a_read_that_never_ends_is_given_up(tmp_path, monkeypatch):
    (tmp_path / "stalling.py").write_text(
        "import threading\ndef stall(row):\n    return threading.Event().wait() if row else row\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import stalling

    table = jsd.from_arrays(np.arange(100, dtype=np.int32)).map_host(stalling.stall)._pipeline.table
    (figures,) = run_trials(table, [Setting(4)], seconds=0.01, limit=1.5)
    assert set(figures.values()) == {None}


def test_an_error_inside_the_loop_is_one_line(cli, write):
    write("data.h5", {"x": np.zeros(1000, np.float32)}, chunks=(100,), compression="gzip")
    with h5py.File("data.h5", "a") as file:
        file["x"].id.write_direct_chunk((500,), b"not gzip")
    (error,) = cli.error("bench data.h5 --seconds=0.01").splitlines()
    assert error.startswith("data.h5:/x: the chunk [500:600] cannot be read")


def test_a_plot_that_cannot_be_drawn_is_refused_before_the_file_is_opened(cli, monkeypatch):
    assert "has to end in" in cli.error("bench absent.h5 --plot=absent.h5")
    assert "cannot be written" in cli.error("bench absent.h5 --plot=nowhere/a.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "jax-sgmc-data[plot]" in cli.error("bench absent.h5 --plot=a.png")


@pytest.mark.parametrize(
    ("rates", "chosen"),
    [
        ([100, 110, 390], 0),
        ([100, 200, 790], 1),
        ([100, 200, 810], 2),
        ([None, None, 1], 2),
        ([None, None, None], None),
    ],
)
def test_speed_has_to_make_up_for_less_mixing_and_for_leaving_the_defaults(rates, chosen):
    plain = Setting(32)
    settings = [plain, replace(plain, cached_batches=8), Setting(32, jsd.BlockShuffle(10, 2))]
    assert best(settings, rates) == (None if chosen is None else settings[chosen])
