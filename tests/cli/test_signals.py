"""A signal stops a command wherever it arrives."""

import contextlib
import os
import signal
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from jax_sgmc_data.base.signals import signals_as_interrupts
from jax_sgmc_data.cli import bench, convert


def in_a_finalizer(number):
    weakref.finalize(set(), signal.raise_signal, number)


def silenced(number):
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(number)


@pytest.fixture
def lose_signal(monkeypatch, write):
    """Has a signal arrive after a step of a command, at a place that drops its exception."""
    write("data.h5", {"x": np.arange(100)})

    def lose_signal(module, name, how, number):
        step = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, **named: (step(*args, **named), how(number))[0]
        )

    return lose_signal


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("how", [in_a_finalizer, silenced])
@pytest.mark.parametrize("step", ["survey", "rewrite"])
def test_convert_stops_and_keeps_the_old_file(cli, lose_signal, step, how, number):
    Path("out.h5").write_text("old")
    lose_signal(convert, step, how, number)
    status, _, errors = cli("convert data.h5 out.h5 --overwrite")
    assert status == 128 + number
    assert ("100%" in errors) == (step == "rewrite")
    assert sorted(os.listdir()) == ["data.h5", "out.h5"]
    assert Path("out.h5").read_text() == "old"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_bench_stops_and_the_next_command_runs(cli, lose_signal):
    lose_signal(bench, "survey", in_a_finalizer, signal.SIGTERM)
    assert cli.error("bench data.h5", 128 + signal.SIGTERM) == "interrupted.\n"
    assert cli.report("convert data.h5 out.h5")["rows"] == 100


def test_other_errors_of_finalizers_are_still_reported(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", seen.append)
    with signals_as_interrupts():
        weakref.finalize(set(), lambda: 1 / 0)
    assert [error.exc_type for error in seen] == [ZeroDivisionError]
    assert sys.unraisablehook == seen.append
