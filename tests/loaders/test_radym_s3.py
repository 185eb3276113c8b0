import multiprocessing
import pickle
import socket
import sys

import numpy as np
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.loaders.radym import RadymDataset
from tests.support.radym import read_quarters, write_collection

FIELDS = ["rgb", "camera_from_world", "intrinsics", "depth", "mask", "flow", "object_info", "caption"]


def options_for(port, **more):
    return {"key": "testing", "secret": "testing", "endpoint_url": f"http://127.0.0.1:{port}", **more}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_collection(tmp_path_factory.mktemp("radym"))


@pytest.fixture(scope="module")
def options(root):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = options_for(server.get_host_and_port()[1])
    store = s3fs.S3FileSystem(**options)
    store.mkdir("radym")
    store.pipe({f"radym/set/{path.relative_to(root)}": path.read_bytes() for path in root.rglob("*") if path.is_file()})
    store.pipe({"radym/set/list.txt": b"take.2\n", "radym/set/drives/night/views/1/depth/clip1.zip": b"cut"})
    store.call_s3("put_object", Bucket="radym", Key="set/views/")
    yield options
    server.stop()


def test_a_bucket_gives_what_the_folder_gives(root, options):
    remote = pickle.loads(pickle.dumps(RadymDataset("s3://radym/set/", storage_options=options)))
    assert [remote.num_frames(video) for video in range(len(remote))] == [14, 14, 23]
    np.testing.assert_equal(*(each.read(2, [21, 4, 4], 1, FIELDS) for each in (remote, RadymDataset(root))))
    assert len(RadymDataset("s3://radym", storage_options=options, filter_list_path="set/list.txt")) == 1


def test_local_videos_may_have_their_depth_in_a_bucket(root, options):
    dataset = RadymDataset(root / "views", depth_path="s3://radym/set/drives/night/views", storage_options=options)
    assert read_quarters(dataset.read(0, [6], fields="depth")["depth"][0]) == (4, 1, 7)
    with pytest.raises(
        MolmoAssetsError, match=r"s3://radym/set/drives/night/views/0/depth/take\.2\.zip does not exist"
    ):
        dataset.read(1, [6], fields="depth")
    with pytest.raises(MolmoAssetsError, match=r"s3://radym/.*/1/depth/clip1\.zip cannot be read"):
        dataset.read(0, [6], 1, "depth")


def test_a_forked_child_makes_its_own_connection(options):
    def read(frame):
        assert read_quarters(dataset.read(1, [frame], 1)["mask"][0]) == (2, 1, frame)

    dataset = RadymDataset("s3://radym/set/views/0", num_views=2, fields=["rgb", "mask"], storage_options=options)
    read(3)
    child = multiprocessing.get_context("fork").Process(target=read, args=(20,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    read(9)


def test_a_wrong_bucket_or_a_dead_endpoint_is_named(options, monkeypatch):
    with pytest.raises(UsageError, match="s3://absent/set does not exist"):
        RadymDataset("s3://absent/set", storage_options=options)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        dead = options_for(deaf.getsockname()[1], config_kwargs={"retries": {"max_attempts": 0}})
        with pytest.raises(MolmoAssetsError, match=r"s3://radym/set cannot be read .*storage_options"):
            RadymDataset("s3://radym/set", storage_options=dead)


def test_without_the_extra_the_error_names_it(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(UsageError, match=r"pip install '\.\[s3\]'"):
        RadymDataset("s3://radym/set", storage_options=options)
