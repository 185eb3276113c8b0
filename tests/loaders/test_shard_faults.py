"""What is litter, what is damage, and what is a fault of the software."""

import io
import json
import pickle
import random
import shutil
import tarfile
import zipfile

import av
import numpy as np
import pytest

from molmo_assets import MolmoAssetsError, ShardDataset
from molmo_assets.core.errors import is_software_fault
from molmo_assets.formats.archives import npy_bytes, npz_bytes
from molmo_assets.io.tars import Damage, read_tar
from molmo_assets.loaders.shards.decoding import decoder_for
from molmo_assets.loaders.shards.windows import decode_window
from tests.support.commands import convert
from tests.support.s3 import s3  # noqa: F401
from tests.support.shards import keys, names, write_set, write_tar, write_wdinfo
from tests.support.truth import STORED, WRIST

APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X        " + bytes(139)


@pytest.fixture(scope="module")
def windows(house, tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows") / "made"
    convert(house, folder, "webdataset", "--cameras", WRIST, "--buffer", "2s30", "--lowdim")
    return folder


def restate(folder, **fields):
    path = folder / "wdinfo.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


def pack_on_a_mac(path):
    members = [("./._.", APPLE_DOUBLE), ("./.DS_Store", b"Bud1")]
    for name, content in read_tar(path):
        members += [(f"._{name}", APPLE_DOUBLE), (name, content), (f"__MACOSX/more/._{name}", APPLE_DOUBLE)]
    write_tar(path, members, tarfile.PAX_FORMAT)


def zero(path, member, size=1024):
    with tarfile.open(path) as tar:
        offset = tar.getmembers()[member].offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(min(size, path.stat().st_size - offset)))


def eighteen(folder, tars=3):
    """One key, so that no other tar tells how many samples there were."""
    for number in range(tars):
        own = names(18)[number * 18 // tars : (number + 1) * 18 // tars]
        write_tar(folder / f"text/{number}.tar", [(f"{name}.txt", b"word " * 700) for name in own])
    return restate(write_wdinfo(folder, [f"{n}.tar" for n in range(tars)]), total_key_count=18, chunk_size=18 // tars)


def assert_loses(root, lost, total, words):
    with pytest.raises(MolmoAssetsError, match=f"Damaged sample: .*{words}"):
        list(ShardDataset(root))
    dataset = ShardDataset(root, on_error="skip")
    assert (keys(dataset), dataset.skipped) == ([f"s{n}" for n in range(total) if n not in lost], len(lost))


@pytest.mark.parametrize("littered", ["text", "*"])
def test_what_a_mac_adds_is_neither_read_nor_counted(tmp_path, littered):
    for tar in write_set(tmp_path, [4, 3]).glob(f"{littered}/part/*.tar"):
        pack_on_a_mac(tar)
    for litter in (".DS_Store", "text/part/._0.tar", "metas/part/._0.tar"):
        (tmp_path / litter).write_bytes(APPLE_DOUBLE)
    restate(tmp_path, data_list=["part/._0.tar", "part/0.tar", "part/1.tar"])
    dataset = ShardDataset(tmp_path)
    assert (len(dataset), [sample["text"] for sample in dataset], dataset.skipped) == (7, names(7), 0)


def test_windows_that_were_packed_again_on_a_mac_are_the_same(windows, tmp_path):
    before = list(ShardDataset(shutil.copytree(windows, tmp_path / "copy")))
    for tar in tmp_path.rglob("*.tar"):
        pack_on_a_mac(tar)
    assert len(before) > 1
    np.testing.assert_equal(list(ShardDataset(tmp_path / "copy")), before)


def test_an_npz_that_was_zipped_on_a_mac_gives_its_array():
    with zipfile.ZipFile(content := io.BytesIO(npz_bytes(a=np.arange(3))), "a") as archive:
        archive.writestr("__MACOSX/", b"")
        archive.writestr("__MACOSX/._a.npy", APPLE_DOUBLE)
    assert decoder_for("key", "a.npz", {})(content.getvalue()).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("member", "size", "words"),
    [
        (2, 512, "zeros"),
        (2, 1024, "zeros"),
        (0, 9000, "zeros"),
        (5, 1024, "zeros"),
        (2, 10**6, "ends before"),
        (0, 10**6, "ends before"),
    ],
)
def test_zeros_over_a_header_are_not_taken_for_the_end(tmp_path, member, size, words):
    zero(eighteen(tmp_path) / "text/1.tar", member, size)
    assert_loses(tmp_path, range(6 + member, 12), 18, f"text/1.tar .*{words}")


@pytest.mark.parametrize("zeroed", ["text", "metas", "*"])
def test_zeros_in_any_keys_tar_lose_the_same_samples(tmp_path, zeroed):
    for tar in write_set(tmp_path, [4, 3, 2]).glob(f"{zeroed}/part/0.tar"):
        zero(tar, 1)
    assert_loses(tmp_path, {1, 2, 3}, 9, "zeros")


def test_zeros_are_found_without_a_total_in_a_store_and_by_verifys_reader(s3, tmp_path):  # noqa: F811
    zero(restate(eighteen(tmp_path, 1), total_key_count=None) / "text/0.tar", 17)
    s3.put_folder(tmp_path, "set")
    assert_loses(f"{s3.url}/set", {17}, 18, "zeros")
    with pytest.raises(Damage, match="zeros"):
        list(read_tar(tmp_path / "text/0.tar"))


@pytest.mark.parametrize("total", [0, 17, 18, 20, 30, 10**9, "many", None])
def test_a_whole_set_is_read_whatever_its_total_says(tmp_path, total, caplog):
    dataset = ShardDataset(restate(eighteen(tmp_path), total_key_count=total, chunk_size=10))
    assert (keys(dataset), len(dataset)) == (names(18), 18)
    assert (f"states {total} samples, but its tars hold 18" in caplog.text) == (total in (20, 10**9))


@pytest.mark.parametrize(
    "ending",
    [
        lambda size: bytes(1024),
        lambda size: bytes(512),
        lambda size: bytes(1024 + -(size + 1024) % (1 << 20)),
        lambda size: bytes(1024) + b"a signature " * 100,
    ],
)
def test_the_ways_in_which_writers_end_a_tar_are_no_damage(tmp_path, ending):
    path = restate(eighteen(tmp_path, 1), total_key_count=20, chunk_size=20) / "text/0.tar"
    path.write_bytes(path.read_bytes()[: 18 * 4096] + ending(18 * 4096))
    assert keys(ShardDataset(tmp_path)) == names(18)


def one_member(folder, name, content):
    write_tar(folder / "thing/0.tar", [(name, content)])
    return write_wdinfo(folder, ["0.tar"])


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("kind", [TypeError, AttributeError, NameError, ImportError, AssertionError])
def test_a_decoders_own_fault_is_raised_as_it_is_and_names_the_sample(tmp_path, kind, on_error):
    def broken(content):
        raise kind("a bug")

    dataset = ShardDataset(write_set(tmp_path, [2]), decoders={"text": broken}, on_error=on_error)
    with pytest.raises(kind, match=r"(?s)a bug.*text/part/0.tar: .*s0"):
        list(dataset)
    assert dataset.skipped == 0


def test_a_library_that_has_changed_does_not_make_samples_damaged(house, tmp_path, monkeypatch):
    cases = [
        (av, "open", "a.mp4", STORED[5].video(house, WRIST).read_bytes()),
        (np, "frombuffer", "a.pkl", pickle.dumps(np.arange(3))),
        (np.lib.format, "read_array_header_1_0", "a.npy", npy_bytes(np.zeros((1, 2, 3, 4, 1), "i2"))),
    ]
    for module, function, name, content in cases:
        dataset = ShardDataset(one_member(tmp_path, name, content), on_error="skip")
        with monkeypatch.context() as patch, pytest.raises(TypeError, match="argument"):
            patch.setattr(module, function, lambda: None)
            list(dataset)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cut.npy", npy_bytes(np.arange(9))[:-1]),
        ("header.npy", npy_bytes(np.arange(9)).replace(b"'descr'", b"[1,2,3]")),
        ("call.pkl", b"K\1)R."),
        ("append.pkl", b"K\1K\1a."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bytes_that_trip_a_library_are_still_damage(tmp_path, name, content):
    dataset = ShardDataset(one_member(tmp_path, name, content), on_error="skip")
    assert (list(dataset), dataset.skipped) == ([], 1)


@pytest.mark.parametrize("value", [7, [1], {1: 2}, {(0, "a"): 1}, {(0, 0): {"action": 1, "is_pad": 1}, (1, 0): 2}])
def test_a_window_member_of_the_wrong_shape_is_a_value_error(value):
    content = npz_bytes(pickled=True, data=np.array(value, dtype=object))
    with pytest.raises(ValueError, match="action"):
        decode_window({"": ("w.action.(0,0).1.npz", content)}, {})


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_no_changed_byte_looks_like_a_fault_of_the_software():
    value = {"a": np.arange(4.0), "b": [np.float32(1), "text"], "c": np.array([{}], dtype=object)}
    whole = [("a.pkl", pickle.dumps(value, protocol)) for protocol in (2, 5)]
    whole += [("a.npy", npy_bytes(np.arange(4))), ("a.npz", npz_bytes(a=np.arange(4)))]
    chance = random.Random(0)
    for name, content in whole * 500:
        changed = bytearray(content)
        changed[chance.randrange(len(content))] = chance.randrange(256)
        try:
            decoder_for("key", name, {})(bytes(changed))
        except Exception as error:
            assert not is_software_fault(error), (name, changed)
