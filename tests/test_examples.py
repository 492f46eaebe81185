"""The demo and the examples that train, run as from the command line."""

import gzip
import re
import struct

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jax_sgmc_data as jsd
from examples import demo, fashion_mnist, molecules, train
from jax_sgmc_data import standard


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(remote, path, timeout):
        raise ConnectionError(f"{path} would be downloaded.")

    monkeypatch.setattr(standard, "download", refuse)


def number_after(label, text):
    return float(re.search(rf"{label}: ([\d.]+)", text)[1])


def write(path, **fields):
    with h5py.File(path, "w") as file:
        file.update(fields)
    return str(path)


@pytest.fixture
def run_demo(tmp_path, capsys):
    def run(*flags):
        demo.main(["--out", str(tmp_path / "out"), *flags])
        return capsys.readouterr().out

    return run


def table_in(printed):
    """The mean and standard deviation of each coefficient in the demo's summary."""
    lines = re.findall(r"^(\S+) +(-?[\d.]+) +([\d.]+) +[\d.]+ +[\d.]+ +[\d.]+$", printed, re.M)
    return {name: (float(mean), float(sd)) for name, mean, sd in lines}


def test_demo_samples_the_flights(run_demo, tmp_path):
    printed = run_demo("--samples", "300")
    assert "327,346 rows, 31 coefficients" in printed
    assert "The samples pass" in printed
    assert number_after("Largest R-hat", printed) < 1.1
    assert (tmp_path / "out/demo.png").read_bytes().startswith(b"\x89PNG")

    flights = pd.read_parquet(tmp_path / "out/flights.parquet").dropna()
    assert flights["late"].sum() == 77_630
    # At the mode of a logistic regression, the predicted share of each group is its real share.
    mean = {name: mean for name, (mean, _) in table_in(printed).items()}
    logit = mean["intercept"]
    for name in ("distance", "hour"):
        logit += mean[name] * (flights[name] - flights[name].mean()) / flights[name].std()
    for name in ("origin", "month", "carrier"):
        logit += (f"{name}=" + flights[name].astype(str)).map(mean).fillna(0)
    gaps = expit(logit) - flights["late"].astype(float)
    for name in ("origin", "month"):
        assert gaps.groupby(flights[name], observed=True).mean().abs().max() < 0.003


def test_demo_takes_parquet_with_text_and_nulls(run_demo, tmp_path):
    random = np.random.default_rng(0)
    clinic, dose = random.choice(["north", "south"], 2000), random.normal(50, 10, 2000)
    ill = random.random(2000) < expit(-1 + 2 * (clinic == "south") - (dose - 50) / 10)
    dose[:7] = np.nan
    table = {"clinic": clinic, "dose": dose, "state": np.where(ill, "ill", "well")}
    pd.DataFrame(table).to_parquet(tmp_path / "mine.parquet")
    printed = run_demo(
        *("--parquet", str(tmp_path / "mine.parquet"), "--features", "dose", "clinic"),
        *("--labels", "state", "--positive", "ill", "--samples", "400"),
    )
    assert "1,993 rows, 3 coefficients" in printed
    found = table_in(printed)
    for name, truth in {"intercept": -1, "clinic=south": 2, "dose": -1}.items():
        assert abs(found[name][0] - truth) < 3 * found[name][1] < 0.4


def test_demo_takes_unscaled_features_and_sorted_classes(run_demo, tmp_path):
    labels = np.repeat([3, 7, 9], 100)
    x = np.random.default_rng(0).normal(size=(300, 2, 2))
    x[:, 0, 0] = 5e4 + 1e3 * (x[:, 0, 0] + 6 * (labels == 7))
    x[:, 1, 1] = 0.1
    fields = {"run/inputs": x.astype(">f8"), "run/kind": labels[:, None]}
    for seed in "01":  # The second finds the first one's output in its folder.
        printed = run_demo(
            *("--hdf5", write(tmp_path / f"{seed}.h5", **fields), "--samples", "200"),
            *("--features", "run/inputs", "--labels", "run/kind", "--positive", "7"),
            *("--seed", seed),
        )
    found = table_in(printed)
    assert found["run/inputs[0]"][0] > 3
    np.testing.assert_allclose(found["run/inputs[3]"], (0, 1), atol=0.25)  # It keeps its prior.


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({"y": [0, 1, 2, 1]}, [], r"labels are \[0 1 2\].*--positive"),
        ({"y": [1, 1, 1, 1]}, [], r"labels are \[1\]"),
        ({}, ["--positive", "5"], r"labels are \[0 1\]"),
        ({"y": np.eye(4)}, [], r"labels have shape \(4, 4\)"),
        ({"x": [0, np.nan, 1, 2]}, [], "NaN"),
        ({}, ["--labels", "target"], "target"),
    ],
)
def test_demo_says_what_is_wrong_with_a_file(run_demo, tmp_path, fields, flags, message):
    path = write(tmp_path / "mine.h5", **{"x": np.eye(4), "y": [0, 1, 0, 1], **fields})
    with pytest.raises(SystemExit, match=rf"(?s)Cannot use .*mine\.h5.*{message}"):
        run_demo("--hdf5", path, *flags)


def test_demo_refuses_a_huge_file_before_reading_it(run_demo, tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (10**6, 1000), "f4")
        file.create_dataset("y", (10**6,), "i1")
    with pytest.raises(SystemExit, match="1,000,000 rows of 1,000 values are too many"):
        run_demo("--hdf5", str(tmp_path / "huge.h5"))


@pytest.mark.parametrize(("labels", "larger"), [([-1, 1], 1), ([2, 1], 2), ([True, False], 1)])
def test_demo_predicts_the_larger_of_two_labels(labels, larger):
    assert demo.is_positive(np.array(labels), None, None).tolist() == [x == larger for x in labels]


def write_idx(path, array):
    header = struct.pack(f">2x2B{array.ndim}I", 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


@pytest.fixture
def images(tmp_path):
    """Writes noisy images with one bright pixel a class. A fifth of the test labels are wrong."""
    random, written = np.random.default_rng(0), {}
    for prefix, count in (("train", 600), ("t10k", 50)):
        labels = random.integers(10, size=count)
        pixels = random.integers(40, size=(count, 12)) + 200 * np.eye(10, 12, dtype=int)[labels]
        if prefix == "t10k":
            labels[:10] = (labels[:10] + 1) % 10
        written[prefix] = pixels.reshape(count, 3, 4)
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte.gz", written[prefix])
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte.gz", labels)
    return written


def run_fashion_mnist(folder, *flags):
    fashion_mnist.main(["--data-dir", str(folder), "--out", str(folder / "out"), *flags])


def test_fashion_mnist_learns_from_compressed_chunks(images, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"below 90\.0%"):
        run_fashion_mnist(tmp_path, "--batch-size", "32", "--window", "2", "--min-accuracy", "0.9")
    printed = capsys.readouterr().out
    assert number_after("Test accuracy", printed) == 80
    assert "BlockShuffle" in printed
    with h5py.File(tmp_path / "out/fashion_mnist.h5") as file:
        assert file["train/image"].compression == "gzip"
        assert file["train/image"].chunks == (256, 3, 4)
        np.testing.assert_array_equal(file["train/image"], images["train"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "would be downloaded"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "is damaged"),
        (lambda path: write_idx(path, np.zeros(50)), "not a whole IDX file"),
    ],
)
@pytest.mark.usefixtures("images")
def test_fashion_mnist_names_a_damaged_file(tmp_path, damage, message):
    damage(tmp_path / "t10k-images-idx3-ubyte.gz")
    with pytest.raises(SystemExit, match=f"t10k-images.*{message}"):
        run_fashion_mnist(tmp_path)


def test_fashion_mnist_prefers_debians_folder_if_it_exists(tmp_path, monkeypatch):
    monkeypatch.setattr(fashion_mnist, "DEBIAN_DIR", tmp_path / "debian")
    assert fashion_mnist.parse_arguments([]).data_dir is None
    (tmp_path / "debian").mkdir()
    assert fashion_mnist.parse_arguments([]).data_dir == tmp_path / "debian"


@pytest.fixture
def run_train(tmp_path):
    """Trains on dark and bright images, which stay so when flipped. 10 test labels are wrong."""
    random = np.random.default_rng(0)
    for prefix, count in (("train", 600), ("t10k", 150)):
        labels = random.integers(2, size=count)
        pixels = random.integers(40, size=(count, 6, 6)) + 200 * labels[:, None, None]
        if prefix == "t10k":
            labels[-10:] ^= 1
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte.gz", pixels)
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte.gz", labels)
    folders = ["--data-dir", str(tmp_path), "--out", str(tmp_path / "out")]
    return lambda *flags: train.main([*folders, *flags])


def test_train_counts_each_test_image_once_and_resumes(run_train, capsys):
    with pytest.raises(SystemExit, match=r"below 95\.0%"):
        run_train("--epochs", "3", "--min-accuracy", "0.95")
    printed = capsys.readouterr().out
    assert "Epoch 3: 140 of 150" in printed
    assert "the same parameters" in printed


def test_train_fails_if_the_resumed_loader_gives_other_batches(run_train, monkeypatch):
    monkeypatch.setattr(
        jsd.DeviceLoader, "load_state", lambda self, _: self.seek(self.init_state(1), 2)
    )
    with pytest.raises(SystemExit, match="the parameters differ"):
        run_train("--epochs", "1")


def test_the_graph_network_learns(capsys):
    molecules.main(["--molecules", "1000", "--epochs", "6"])
    errors = [float(x) for x in re.findall(r"error (\S+)", capsys.readouterr().out)]
    assert errors[-1] < errors[0] / 2
