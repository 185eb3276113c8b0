# ruff: noqa: F811
import hashlib
import json
import random
import shutil
import subprocess
import sys
import threading

import pytest

from molmo_assets import MolmoAssetsError, ShardDataset
from molmo_assets.core.errors import UsageError
from molmo_assets.core.progress import Progress
from molmo_assets.io import disk_dict, export_file, storage
from molmo_assets.io.documents import json_bytes
from molmo_assets.pipeline.exporting import mirror
from molmo_assets.pipeline.exporting.upload import JOURNAL, is_uploaded, require_destination, upload_export
from tests.support import truth
from tests.support.commands import cli, convert
from tests.support.s3 import KEY, SECRET, s3  # noqa: F401
from tests.support.truth import SHOULDER, WRIST

ACTION = "aspect_ratio_16_9/action"


@pytest.fixture(scope="module")
def exports(house, tmp_path_factory):
    """`fewer` has one camera of `first`. `relative` has the names and sizes of `loose`, but other actions."""
    folder = tmp_path_factory.mktemp("exports")
    flags = ["--samples-per-file", 1, "--cameras", SHOULDER]
    convert(house, folder / "first", "cosmos", *flags, WRIST)
    convert(house, folder / "loose", "cosmos", *flags, WRIST, "--layout", "folder")
    convert(house, folder / "relative", "cosmos", *flags, WRIST, "--layout", "folder", "--action", "joint_pos_rel")
    convert(house, folder / "fewer", "cosmos", *flags)
    return folder


def upload(folder, destination, **options):
    return upload_export(folder, str(destination), Progress(), **options)


def writes(s3):
    found = [(r.method, r.path.split("/", 3)[-1]) for r in s3.requests if r.method in ("PUT", "DELETE")]
    s3.requests.clear()
    return [write for write in found if write[1] != JOURNAL]


def assert_mirrors(s3, folder):
    objects = s3.objects("to")
    document = json.loads(objects.pop("export.json"))
    found = {name: {"bytes": len(each), "sha256": hashlib.sha256(each).hexdigest()} for name, each in objects.items()}
    assert found == document["files"]
    assert document["counts"]["bytes"] == sum(map(len, objects.values()))
    assert {name: each["sha256"] for name, each in found.items() if "wdinfo" not in name} == truth.checksums(folder)
    assert json.loads(objects["aspect_ratio_16_9/wdinfo.json"])["root"] == "to/aspect_ratio_16_9"
    assert is_uploaded(folder, f"{s3.url}/to")


def test_an_export_arrives_whole_through_faults_with_its_metadata_last(s3, exports):
    require_destination(f"{s3.url}/to")
    assert not is_uploaded(exports / "first", f"{s3.url}/to")
    s3.fault = lambda request: {1: 500, 2: 503}.get(s3.requests.count(request))
    counts = upload(exports / "first", f"{s3.url}/to/")
    s3.fault, order = lambda _: None, [name for _, name in writes(s3)]
    assert order[-1] == "export.json"
    assert [name.endswith(".tar") for name in order] == [True] * 8 * 3 + [False] * 4 * 3
    assert_mirrors(s3, exports / "first")
    stored = s3.objects("to")
    assert (counts["files_uploaded"], counts["bytes_uploaded"]) == (12, sum(map(len, stored.values())))
    assert not any(secret.encode() in content for content in stored.values() for secret in (KEY, SECRET))
    marks = {truth.read_mark(sample["video"][7]) for sample in ShardDataset(f"{s3.url}/to")}
    assert marks == {(5, truth.WRIST_PLACE, 7), (5, truth.SHOULDER_PLACE, 7)}


def test_only_what_changed_or_went_missing_is_sent_and_old_files_go_last(s3, exports):
    upload(exports / "first", f"{s3.url}/to")
    writes(s3)
    assert upload(exports / "first", f"{s3.url}/to")["files_uploaded"] == 0
    assert [request for request in s3.requests if request.method not in ("GET", "HEAD")] == []

    lost = next(name for name in s3.objects("to") if "/video/" in name)
    s3.client.delete_object(Bucket=s3.bucket, Key=f"to/{lost}")
    writes(s3)
    upload(exports / "first", f"{s3.url}/to")
    assert writes(s3) == [("PUT", lost), ("PUT", "export.json")]

    s3.put("to/notes.txt", b"someone's")
    assert not is_uploaded(exports / "fewer", f"{s3.url}/to")
    assert upload(exports / "fewer", f"{s3.url}/to")["files_removed"] == 4
    order = writes(s3)
    assert [method for method, _ in order[-5:]] == ["PUT"] + ["DELETE"] * 4
    assert order[-5][1] == "export.json"
    assert s3.objects("to")["notes.txt"] == b"someone's"
    s3.client.delete_object(Bucket=s3.bucket, Key="to/notes.txt")
    assert_mirrors(s3, exports / "fewer")


def test_a_name_that_was_reused_with_other_bytes_is_not_trusted_after_a_failure(s3, exports):
    upload(exports / "loose", f"{s3.url}/to")
    before = s3.objects("to")
    s3.fault = lambda request: 500 if request.method == "PUT" and request.path.endswith(".parquet") else None
    with pytest.raises(MolmoAssetsError, match=r"episodes.parquet: gave up after 7 tries: .* answers 500"):
        upload(exports / "relative", f"{s3.url}/to")
    s3.fault, after = lambda _: None, s3.objects("to")
    reused = [name for name in before if name.startswith("action/")]
    assert [(len(after[name]), after[name] == before[name]) for name in reused] == [(len(before[reused[0]]), False)] * 2
    assert "export.json" not in after
    assert not is_uploaded(exports / "loose", f"{s3.url}/to")
    assert upload(exports / "loose", f"{s3.url}/to")["files_kept"] == 6
    assert s3.objects("to") == before


def test_a_large_file_goes_in_parts_and_survives_a_failed_one(s3, tmp_path, monkeypatch):
    monkeypatch.setitem(storage._S3_PARTS, "chunksize", 5 << 20)
    (tmp_path / "large").write_bytes(content := random.Random(0).randbytes(11 << 20))
    s3.fault = lambda request: 500 if request.method == "PUT" and s3.requests.count(request) == 3 else None
    storage.Location.of(f"{s3.url}/to/large").write(tmp_path / "large")
    assert sum(request.method == "PUT" for request in s3.requests) == 6
    assert s3.objects("to") == {"large": content}


def test_a_killed_upload_resumes(s3, exports):
    reached, killed = threading.Event(), threading.Event()

    def hold_metadata(request):
        if request.method == "PUT" and request.path.endswith(("wdinfo.json", ".parquet")):
            reached.set()
            killed.wait(60)
            return 500

    s3.fault = hold_metadata
    code = (
        "import sys, pathlib, molmo_assets.pipeline.exporting.upload as u;"
        "u.upload_export(pathlib.Path(sys.argv[1]), sys.argv[2], u.Progress())"
    )
    with subprocess.Popen([sys.executable, "-c", code, exports / "first", f"{s3.url}/to"]) as uploading:
        assert reached.wait(60)
        uploading.kill()
    killed.set()
    s3.fault = lambda _: None
    assert "export.json" not in s3.objects("to")
    assert upload(exports / "first", f"{s3.url}/to")["files_kept"] == 8
    assert_mirrors(s3, exports / "first")


@pytest.mark.parametrize("journal", ["in pieces", "on one line, as earlier releases wrote it"])
def test_lists_that_come_in_pieces_lose_no_file_and_no_owner(s3, exports, monkeypatch, journal):
    monkeypatch.setattr(export_file, "_PIECE_BYTES", 50)
    monkeypatch.setattr(disk_dict, "_ROWS_AT_ONCE", 2)
    monkeypatch.setattr(mirror, "_NAMES_AT_ONCE", 5)
    monkeypatch.setattr(storage, "_S3_KEYS_IN_A_PAGE", 3)
    s3.put("to-be-kept/export.json", b"beside it")
    s3.fault = lambda request: 403 if request.method == "PUT" and request.path.endswith(".parquet") else None
    with pytest.raises(MolmoAssetsError, match="refuses access"):
        upload(exports / "first", f"{s3.url}/to", recipe="mugs")
    s3.fault, stored = lambda _: None, json.loads(s3.objects("to")[JOURNAL])
    assert len(stored["files"]) == 12
    if journal != "in pieces":
        s3.put(f"to/{JOURNAL}", json.dumps(stored).encode())
    writes(s3)
    upload(exports / "first", f"{s3.url}/to", recipe="mugs")
    assert not any(name.endswith(".tar") for _, name in writes(s3))
    assert is_uploaded(exports / "first", f"{s3.url}/to", recipe="mugs")
    content = s3.objects("to")["export.json"]
    assert content == json_bytes(json.loads(content)) and content.endswith(b'"recipe": "mugs"\n}\n')
    with pytest.raises(UsageError, match="its recipe is mugs, not bowls"):
        upload(exports / "fewer", f"{s3.url}/to", recipe="bowls")
    counts = upload(exports / "fewer", f"{s3.url}/to", recipe="mugs")
    assert (counts["files_removed"], len(s3.objects("to"))) == (4, 8)
    assert counts["files_kept"] >= 4


def test_a_local_mirror_passes_verify_and_cosmos_finds_its_tars(exports, tmp_path):
    require_destination(str(tmp_path / "new/to"))
    for name, samples in (("first", 2), ("fewer", 1)):
        upload(exports / name, tmp_path / "new/to")
        report = cli("verify", tmp_path / "new/to", "--json", "--num-workers", 1).json
        assert (report["ok"], report["warnings"]) == (True, [])
        assert len(truth.read_cosmos(tmp_path / "new/to")) == samples
        assert truth.checksums(tmp_path / "new/to") == truth.checksums(exports / name)


def test_any_fsspec_url_will_do(exports, tmp_path):
    url = f"memory://{tmp_path.name}/to"
    require_destination(url)
    assert [upload(exports / "first", url)["files_uploaded"] for _ in range(2)] == [12, 0]
    assert [sample["metas"]["camera"] for sample in ShardDataset(url, keys=["metas"])] == [SHOULDER, WRIST]


def test_what_belongs_to_others_is_left_as_it_is(exports, tmp_path):
    def refused(words, **options):
        before = truth.checksums(tmp_path, leave_out=())
        with pytest.raises(UsageError, match=words):
            upload(exports / "first", tmp_path, **options)
        assert truth.checksums(tmp_path, leave_out=()) == before

    (tmp_path / "episodes.parquet").write_text("theirs")
    refused("episodes.parquet is not from an upload of this export")
    (tmp_path / "episodes.parquet").rename(tmp_path / "export.json")
    refused("is not from molmo-assets")
    (tmp_path / "export.json").unlink()
    upload(exports / "fewer", tmp_path, recipe="mugs")
    refused("its recipe is mugs, not bowls", recipe="bowls")
    document = json.loads((tmp_path / "export.json").read_text())
    (tmp_path / "export.json").write_text(json.dumps(document | {"source": {"repo": "other/data"}}))
    refused("its source is other/data", recipe="mugs")


@pytest.mark.parametrize("leads_to", ["nowhere", "plain/within", "episodes.parquet"])
def test_a_link_that_leads_nowhere_is_someones_file_and_hides_no_other(exports, tmp_path, leads_to):
    (tmp_path / "plain").touch()
    (tmp_path / "episodes.parquet").symlink_to(leads_to)
    assert dict(storage.Location.of(tmp_path).sizes()) == {"plain": 0, "episodes.parquet": 0}
    with pytest.raises(UsageError, match=r"episodes\.parquet is not from an upload of this export"):
        upload(exports / "first", tmp_path)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_listing_that_a_tool_has_laid_out_or_added_to_is_still_ours(exports, tmp_path, monkeypatch, is_sorted):
    monkeypatch.setattr(export_file, "_PIECE_BYTES", 50)
    upload(exports / "first", tmp_path)
    document = json.loads((tmp_path / "export.json").read_text()) | {"notes": {f"{n}": "mine" for n in range(30)}}
    (tmp_path / "export.json").write_text(json.dumps(document, indent=2, sort_keys=is_sorted))
    assert {name: each for piece in export_file.read_files(tmp_path) for name, each in piece.items()} == document[
        "files"
    ]
    assert upload(exports / "fewer", tmp_path)["files_removed"] == 4


def test_an_earlier_listing_cannot_have_files_outside_the_destination_removed(exports, tmp_path):
    upload(exports / "first", tmp_path / "to")
    (tmp_path / "kept").touch()
    document = json.loads((tmp_path / "to/export.json").read_text())
    document["files"] |= {name: {"bytes": 0, "sha256": ""} for name in ("../kept", str(tmp_path / "kept"))}
    (tmp_path / "to/export.json").write_text(json.dumps(document))
    assert upload(exports / "first", tmp_path / "to")["files_removed"] == 0
    assert (tmp_path / "kept").exists()


def test_a_file_that_was_damaged_at_home_is_not_published(exports, tmp_path):
    folder = shutil.copytree(exports / "first", tmp_path / "export")
    next((folder / ACTION).iterdir()).write_bytes(b"damaged")
    with pytest.raises(MolmoAssetsError, match="is missing or damaged"):
        upload(folder, tmp_path / "to")
    assert not (tmp_path / "to/export.json").exists()
    with pytest.raises(UsageError, match="inside the export itself"):
        upload(folder, folder / "copy")


def test_a_destination_that_cannot_work_is_explained_without_a_credential(s3, tmp_path, monkeypatch):
    def explained(destination, words):
        with pytest.raises(MolmoAssetsError, match=words) as error:
            require_destination(destination)
        assert KEY not in str(error.value) and SECRET not in str(error.value)

    (tmp_path / "file").touch()
    explained(f"{tmp_path}/file/to", "not a folder that you can write to")
    explained("s4://bucket/to", "knows no s4://")
    explained(f"s3://{KEY}:{SECRET}@bucket/to", "holds a password")
    explained("s3://no-such-bucket/to", "has no such bucket")
    s3.fault = lambda _: 403
    explained(f"{s3.url}/to", r"refuses access \(AccessDenied\)")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    explained(f"{s3.url}/to", "127.0.0.1:9 cannot be reached")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    explained(f"{s3.url}/to", "no usable credentials")


def test_a_recipe_keeps_its_destination_up_to_date_and_a_loader_reads_it_there(s3, house, project, executor):
    keys = {
        "source": {"folder": str(house)},
        "cameras": [WRIST],
        "exports": [{"format": "cosmos", "to": f"{s3.url}/out"}],
    }
    assert project.run(**keys)["exports"][0]["files_uploaded"] == len(s3.objects("out/train")) == 8
    samples = ShardDataset(f"{s3.url}/out/train", keys=["action"])
    assert sorted(truth.read_joint_mark(sample["action"][0, 0]) for sample in samples) == [(4, 1), (5, 1)]
    assert project.bare(executor, **keys) == {}
    s3.client.delete_object(
        Bucket=s3.bucket, Key=f"out/train/{next(name for name in s3.objects('out/train') if name.endswith('.tar'))}"
    )
    assert (project.bare(executor, **keys), len(s3.objects("out/train"))) == ({"cosmos": 1}, 8)
    s3.put("out/train/export.json", b"{}")
    with pytest.raises(UsageError, match="is not from molmo-assets"):
        project.bare(executor, **keys)


def test_a_destination_that_cannot_be_reached_stops_the_run_before_any_work(s3, hub, project):
    s3.fault = lambda _: 403
    error = project.run(exports=[{"format": "cosmos", "to": f"{s3.url}/out"}], status=1)["error"]
    assert (s3.url in error, hub.shard_bytes_since_last_asked()) == (True, 0)


def test_an_incomplete_export_does_not_replace_a_complete_one(town, project, executor, tmp_path):
    keys = {
        "source": {"max_shards": 2},
        "validate": {"video": "structure"},
        "exports": [{"format": "cosmos", "to": "copy"}],
    }
    project.bare(executor, **keys)
    before, project.home = truth.checksums(tmp_path / "copy/train", leave_out=()), tmp_path / "another"
    town.fail((418, {}), where="00001.tar", times=99)
    assert any("keeps its complete export" in warning for warning in project.run(status=1, **keys)["warnings"])
    assert truth.checksums(tmp_path / "copy/train", leave_out=()) == before != {}
