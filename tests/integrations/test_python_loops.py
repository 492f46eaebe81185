"""The benchmark's loops do the same work, so that their times compare."""

import numpy as np

from benchmarks import python_loops


def test_every_tf_pipeline_gives_each_mapped_row_once():
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(300, 2, 2), dtype=np.uint8), np.arange(300, dtype=np.int32)
    weights = rng.standard_normal((4, 3), np.float32)
    expected = np.maximum(x.reshape(300, 4) / 255 @ weights, 0)
    for pipeline in python_loops.tf_mapped(x, y, weights).values():
        found, rows = map(np.concatenate, zip(*pipeline.as_numpy_iterator(), strict=True))
        assert sorted(rows) == y.tolist() != rows.tolist()
        np.testing.assert_allclose(found, expected[rows], atol=1e-5)


def test_every_library_is_reported(capsys):
    python_loops.compare_shuffled(rows=300, peers=True, repeats=1)
    report = capsys.readouterr().out
    for peer in ("PyTorch", "tf.data", "Grain"):
        assert f"{peer}, default / HostLoader" in report
