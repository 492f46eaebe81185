"""Files on an S3 server and on a plain web server, both of which the tests start on loopback."""

import collections
import functools
import http.server
import io
import itertools
import os
import pickle
import re
import threading
import time

import fsspec
import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import s3fs
import zarr
from moto.server import ThreadedMotoServer

import jax_sgmc_data as jsd
from jax_sgmc_data.base import retries
from tests.support import assert_same, draw

pytestmark = pytest.mark.filterwarnings("ignore:::zarr.*")

CHUNKS, CHUNK_ROWS = 12, 2000
X = np.random.default_rng(0).random((CHUNKS * CHUNK_ROWS, 12), np.float32)
EVERY_ROW = np.arange(len(X))


def write_hdf5(path, x=X):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, chunks=(CHUNK_ROWS, 12), compression="gzip")


def write_parquet(path, x=X):
    columns = {"x": pa.FixedSizeListArray.from_arrays(x.ravel(), 12), "y": x[:, 0]}
    pq.write_table(pa.table(columns), path, row_group_size=CHUNK_ROWS)


def write_zarr(path, x=X):
    zarr.open_group(path, mode="w").create_array("x", data=x, chunks=(CHUNK_ROWS, 12))
    zarr.consolidate_metadata(path)


WRITERS = {"a.h5": write_hdf5, "a.parquet": write_parquet, "a.zarr": write_zarr}
READERS = {"a.h5": jsd.from_hdf5, "a.parquet": jsd.from_parquet, "a.zarr": jsd.from_zarr}
EACH = pytest.mark.parametrize("name", WRITERS)


class Handler(http.server.SimpleHTTPRequestHandler):
    """Lists no folder. It fails once for each of the server's `failures`."""

    def log_message(self, *_):
        pass

    def list_directory(self, path):
        self.send_error(404)

    def send_head(self):
        server = self.server
        with server.lock:
            server.requests[self.command] += 1
            failure = next(server.failures, None)
            server.waiting += 1
            server.most_waiting = max(server.most_waiting, server.waiting)
        time.sleep(server.delay)
        with server.lock:
            server.waiting -= 1
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        path = self.translate_path(self.path)
        if failure == "reset":
            self.close_connection = True
            return None
        if failure:
            return self.send_error(failure)
        if not (wanted and server.has_ranges and os.path.isfile(path)):
            return super().send_head()
        with open(path, "rb") as file:
            piece = file.read()[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(piece)))
        self.end_headers()
        return io.BytesIO(piece)


class WebServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    has_ranges, delay, waiting, most_waiting = True, 0, 0, 0

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        self.requests, self.failures, self.lock = collections.Counter(), iter(()), threading.Lock()
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"

    def open(self, name, **options):
        WRITERS[name](self.folder / name)
        return READERS[name](f"{self.url}/{name}", **options)


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(retries, "WAITS", (0.001,) * len(retries.WAITS))


@pytest.fixture
def web(tmp_path):
    with WebServer(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def s3():
    """A filesystem with the bucket `data`. URLs lead to it too."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
    }
    settings |= {"EC2_METADATA_DISABLED": "true", "ENDPOINT_URL": endpoint}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        filesystem = s3fs.S3FileSystem(endpoint_url=endpoint)
        filesystem.mkdir("data")
        yield filesystem
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def upload(s3, folder, name, place, x=X):
    WRITERS[name](folder / name, x)
    s3.put(str(folder / name), f"data/{place}", recursive=True)


@EACH
def test_a_chunk_costs_one_request_and_requests_overlap(web, name):
    data = web.open(name)
    web.requests.clear()
    web.delay = 0.05
    assert_same(data.read(EVERY_ROW)["x"], X)
    assert web.requests["GET"] == CHUNKS
    assert web.requests["HEAD"] <= 1
    assert web.most_waiting > 2


@EACH
def test_a_loader_and_a_pickled_copy_read_from_a_url(web, name):
    with jsd.HostLoader(pickle.loads(pickle.dumps(web.open(name))), 8) as loader:
        batches, info = draw(loader, 5)
    assert_same(batches["x"], X[info.index])


@EACH
def test_a_server_that_ignores_ranges_sends_a_file_once(web, name):
    web.has_ranges = False
    data = web.open(name)
    web.requests.clear()
    assert_same(data.read(EVERY_ROW)["x"], X)
    assert web.requests["GET"] == (CHUNKS if name == "a.zarr" else 0)


@EACH
@pytest.mark.parametrize("failure", [503, "reset"])
def test_a_passing_failure_is_tried_again(web, name, failure):
    web.failures = iter([failure] * 2 + [None, failure])
    data = web.open(name)
    web.failures = iter([failure, None, None, failure])
    assert_same(data.read(EVERY_ROW)["x"], X)


@EACH
@pytest.mark.parametrize("failure", [503, "reset"])
@pytest.mark.parametrize("successes", [0, 1, 2])
def test_a_lasting_failure_is_never_called_damage(web, name, failure, successes):
    data = web.open(name)
    for attempt in (
        lambda: data.read(EVERY_ROW),
        lambda: READERS[name](f"{web.url}/{name}").read(EVERY_ROW),
    ):
        web.failures = itertools.chain([None] * successes, itertools.repeat(failure))
        with pytest.raises(ConnectionError, match="could not be reached") as error:
            attempt()
        assert not re.search("damaged|corrupt", str(error.value))
    web.failures = iter(())
    assert_same(data.read([5])["x"], X[[5]])


def test_a_users_own_source_is_tried_again_too():
    class Flaky:
        spec, failures = jax.ShapeDtypeStruct((), np.int64), 2

        def __len__(self):
            return 9

        def read(self, indices):
            self.failures -= 1
            if self.failures >= 0:
                raise ConnectionResetError
            return indices

    source = Flaky()
    assert jsd.Dataset(source).read([4]).tolist() == [4]
    source.failures = 99
    with pytest.raises(ConnectionError, match="Flaky could not be reached in 5 tries"):
        jsd.Dataset(source).read([4])


@EACH
def test_what_is_not_there_is_named_without_its_secrets(web, name):
    url = web.url.replace("//", "//me:secret@") + f"/{name}" + "?key=secret" * (name != "a.zarr")
    with pytest.raises((FileNotFoundError, ValueError), match=name) as error:
        READERS[name](url)
    assert "secret" not in str(error.value)


def test_contiguous_data_and_joined_groups_come_in_large_pieces(web):
    with h5py.File(web.folder / "a.h5", "w") as file:
        file["x"], file["g/1/y"], file["g/2/y"] = X, X[:3], X[3:5]
    data = jsd.from_hdf5(f"{web.url}/a.h5", "x")
    web.requests.clear()
    assert_same(data.read(EVERY_ROW[::-7]), X[::-7])
    assert web.requests["GET"] <= 5
    assert_same(jsd.from_hdf5(f"{web.url}/a.h5", "y", join="g/*").read(range(5)), X[:5])


@pytest.mark.parametrize("way", ["url", "object"])
def test_a_link_to_another_file_is_refused(web, way):
    with h5py.File(web.folder / "a.h5", "w") as file:
        file["x"], file["far"], file["near"] = (
            X[:2],
            h5py.ExternalLink("b.h5", "/"),
            h5py.SoftLink("/far"),
        )
    with open(web.folder / "a.h5", "rb") as stream:
        for field in ("far/x", "near/x"):
            with pytest.raises(ValueError, match="another file"):
                jsd.from_hdf5(f"{web.url}/a.h5" if way == "url" else stream, field)


def test_a_ragged_column_notices_that_its_file_on_s3_has_changed(s3, tmp_path):
    upload(s3, tmp_path, "a.parquet", "lists/a.parquet")
    data = jsd.from_parquet("s3://data/lists/a.parquet", {"x": jsd.ragged("x")})
    assert_same(data.read([7])["x"], X[[7]])
    upload(s3, tmp_path, "a.parquet", "lists/a.parquet", X[::-1])
    with pytest.raises(OSError, match="after it was opened"):
        data.read([5000])


def test_open_file_objects(web):
    write_hdf5(path := web.folder / "a.h5")
    for opened in (
        io.BytesIO(path.read_bytes()),
        path.open("rb"),
        fsspec.open(f"{web.url}/a.h5").open(),
    ):
        with opened:
            assert_same(jsd.from_hdf5(opened, "x").read([3, 9000]), X[[3, 9000]])
            assert not opened.closed
    with path.open() as text, pytest.raises(ValueError, match="mode 'rb'"):
        jsd.from_hdf5(text)


@EACH
@pytest.mark.parametrize("way", ["url", "fsspec", "pyarrow"])
def test_a_glob_on_s3(s3, tmp_path, name, way):
    for part in (10, 2):
        upload(s3, tmp_path, name, f"{way}/{part}{name}", X[:3000] + part)
    path, options = f"data/{way}/*{name}", {"filesystem": s3}
    if way == "url":
        path, options = f"s3://{path}", {}
    elif way == "pyarrow":
        options["filesystem"] = pa.fs.S3FileSystem(
            endpoint_override=s3.endpoint_url, region="us-east-1"
        )
    data = pickle.loads(pickle.dumps(READERS[name](path, "x", **options)))
    assert_same(data.read([1, 5999]), np.stack([X[1] + 2, X[2999] + 10]))


def test_a_folder_of_partitions_on_s3(s3, tmp_path):
    for year in (2020, 2021):
        upload(s3, tmp_path, "a.parquet", f"hive/year={year}/a.parquet", X[:2])
    assert jsd.from_parquet("s3://data/hive", "year").read([0, 3]).tolist() == [2020, 2021]
    s3.pipe("data/hive/_delta_log/0.json", b"{}")
    with pytest.raises(ValueError, match="Delta Lake"):
        jsd.from_parquet("s3://data/hive/*/*.parquet")


@pytest.mark.parametrize("name", ["a.h5", "a.parquet"])
def test_a_file_that_changes_on_s3_is_an_error(s3, tmp_path, name):
    upload(s3, tmp_path, name, f"changing/{name}")
    data = READERS[name](f"s3://data/changing/{name}", "x")
    upload(s3, tmp_path, name, f"changing/{name}", X[::-1])
    with pytest.raises(OSError, match="after it was opened"):
        data.read([5000])
