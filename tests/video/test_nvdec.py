"""Tests that take `nvdec` run on hardware and on a CPU stand-in. Those that take `stand_in` never touch a GPU."""

import io
import os
import subprocess
import sys
from importlib.util import find_spec

import av
import numpy as np
import pytest

from molmo_assets import stream_steps
from molmo_assets.core.errors import BadEpisode, UsageError
from molmo_assets.demo.footage import damage_frame
from molmo_assets.transforms.views import FrameCache
from molmo_assets.video.choice import available_decoders, choose_decoder
from molmo_assets.video.decoders import load_decoder
from molmo_assets.video.encode import Codec, write_video
from molmo_assets.video.gpu import devices as gpus
from molmo_assets.video.gpu.devices import GpuFault
from molmo_assets.video.gpu.packets import packets_for_gpu
from molmo_assets.video.gpu.self_test import trial_clip
from molmo_assets.video.pyav import PyAVDecoder, decoded_frames
from molmo_assets.video.types import Clip
from tests.support import truth
from tests.support.commands import cli, convert
from tests.support.gpu import COLOUR_TAGS, NVDECS, decoder_named, standing_in, tagged_video
from tests.support.truth import SHOULDER, STORED, WRIST


@pytest.fixture(params=NVDECS)
def nvdec(request, tmp_path):
    with decoder_named(request.param, tmp_path) as decoder:
        yield decoder


@pytest.fixture
def stand_in(tmp_path):
    with standing_in(tmp_path) as running:
        yield running


@pytest.fixture
def clip(sample_houses):
    return Clip(STORED[2].video(sample_houses, WRIST))


@pytest.mark.parametrize("tags", COLOUR_TAGS)
def test_matrix_and_range_are_the_cpus(nvdec, tags, tmp_path):
    video = tagged_video(tmp_path, tags)
    assert nvdec.prepare(Clip(video))
    np.testing.assert_array_equal(list(nvdec.frames(Clip(video))), truth.decode(video))


def test_clips_of_two_sizes_can_be_open_at_once(nvdec, clip, sample_houses):
    clips = [clip, Clip(STORED[2].video(sample_houses, SHOULDER)), trial_clip(0)]
    found = list(zip(*map(nvdec.frames, clips), strict=False))
    for pictures, each in zip(zip(*found, strict=True), clips, strict=True):
        np.testing.assert_array_equal(pictures, truth.decode(each.content or each.path)[:20])


def test_validation_gives_the_cpus_verdicts(nvdec, houses):
    ours, usual = (
        cli("validate", houses, "--json", "--dry-run", "--decoder", name, "--num-workers", 1)
        for name in ("nvdec", "pyav")
    )
    assert "Decoder: nvdec, as asked" in ours.err
    assert ours.json == usual.json
    assert ours.json["reasons"]["video_damaged"]


def test_a_zero_filled_hole_never_reaches_the_gpu(nvdec, clip, tmp_path):
    (video := tmp_path / "holed.mp4").write_bytes(clip.path.read_bytes())
    damage_frame(video, 20)
    with pytest.raises(BadEpisode, match="damaged picture data in packet 20"):
        next(nvdec.frames(Clip(video)))


@pytest.mark.parametrize(
    "flags", [["webdataset", "--buffer", "8s8", "--depth"], ["cosmos", "--crop", "2,0,4,0", "--frame-stride", 2]]
)
@pytest.mark.parametrize("name", NVDECS)
def test_exports_have_the_cpus_bytes(name, flags, house, tmp_path):
    flags = [*flags, "--resize", "64x96", "--cameras", WRIST, "--num-workers", 1, "--video-check", "structure"]
    with decoder_named(name, tmp_path):
        cli("convert", house, tmp_path / "gpu", "--format", *flags, "--decoder", "nvdec")
    cli("convert", house, tmp_path / "cpu", "--format", *flags, "--decoder", "pyav")
    assert truth.checksums(tmp_path / "gpu") == truth.checksums(tmp_path / "cpu") != {}


@pytest.mark.parametrize(("decoder", "on_gpu"), [("nvdec", 1), ("pyav", 0), ("decord", 0)])
def test_footage_is_read_by_the_decoder_named(stand_in, clip, decoder, on_gpu):
    load_decoder("nvdec")
    stand_in.logged()
    frames = list(FrameCache(decoder=decoder).frames(clip, 52))
    assert [truth.read_mark(frame.to_ndarray(format="rgb24"))[2] for frame in frames] == list(range(52))
    assert stand_in.logged().count("clip") == on_gpu


def test_streaming_gives_the_cpus_steps_on_reused_decoders(stand_in, sample_houses):
    cameras = [WRIST, SHOULDER, f"{WRIST}_depth"]
    ours, usual = (
        stream_steps(sample_houses, config=STORED[2].batch.config, cameras=cameras, decoder=name)
        for name in ("nvdec", "pyav")
    )
    load_decoder("nvdec")
    stand_in.logged()
    episodes = set()
    for step, wanted in zip(ours, usual, strict=True):
        assert all(np.array_equal(step[camera], wanted[camera]) for camera in cameras)
        episodes.add(step["traj_info"]["episode_id"])
    logged = stand_in.logged()
    assert logged.count("decoder 0") == 2 < len(episodes) <= logged.count("clip") / 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("frame missing", "in place of frame 6"),
        ("frame repeated", "in place of frame 7"),
        ("last frame missing", "it gave 19 of 20 frames"),
        ("padded", "wrong size"),
        ("swapped colours", "first picture differs"),
        ("stale picture", "frame 6 differs"),
        ("stale when reused", "frame 6 differs"),
        ("no memory", r"\(CUDA_ERROR_OUT_OF_MEMORY\)"),
    ],
)
def test_the_trial_refuses_a_decoder_that_errs(stand_in, fault, cause):
    stand_in.fail(fault)
    with pytest.raises(UsageError, match=f"nvdec cannot be used.*{cause}.*use pyav"):
        load_decoder("nvdec")


@pytest.mark.parametrize(("fault", "cause"), [("stale picture", "frame 6 differs"), ("crash", "crashed")])
def test_an_nvdec_that_fails_its_trial_stops_before_any_work(stand_in, house, tmp_path, fault, cause):
    stand_in.fail(fault)
    assert cause in cli("validate", house, "--decoder", "nvdec", "--dry-run", status=2).err
    assert cause in convert(house, tmp_path / "out", "cosmos", "--decoder", "nvdec", status=2)["error"]
    assert not (tmp_path / "out").exists()
    with pytest.raises(UsageError, match=cause):
        stream_steps(house, decoder="nvdec")


def test_auto_is_pyav_even_where_nvdec_works(stand_in):
    assert choose_decoder("nvdec").name == "nvdec"
    assert (choose_decoder("auto").name, type(load_decoder("auto"))) == ("pyav", PyAVDecoder)


@pytest.mark.parametrize("fault", ["frame missing", "frame repeated", "last frame missing", "no memory"])
def test_a_later_fault_is_an_error_and_not_a_verdict(stand_in, clip, fault):
    decoder, given = load_decoder("nvdec"), []
    stand_in.fail(fault)
    with pytest.raises(GpuFault, match=f"{clip.path.name} decodes on the CPU, but not on the GPU"):
        decoder.scan(clip, every_frame=True)
    with pytest.raises(GpuFault):
        given.extend(decoder.frames(clip))
    assert [truth.read_mark(picture)[2] for picture in given] == list(range(len(given)))
    stand_in.fail("")
    np.testing.assert_array_equal(list(decoder.frames(clip)), truth.decode(clip.path))


def test_damage_that_the_library_only_prints_is_judged_by_the_cpu(stand_in, clip, capfd):
    with av.open(str(clip.path)) as container:
        entry = container.streams.video[0].index_entries[9]
        start, size = entry.pos + entry.size // 3, entry.size // 3
    content, decoder = clip.path.read_bytes(), load_decoder("nvdec")
    damaged = Clip(clip.path, content[:start] + b"\xff" * size + content[start + size :])
    for read in (lambda: decoder.scan(damaged, every_frame=False), lambda: list(decoder.frames(damaged))):
        with pytest.raises(BadEpisode):
            read()
        printed = capfd.readouterr()
        assert (printed.out, "Decode Error" in printed.err) == ("", True)
    stand_in.fail("false alarm")
    decoder.scan(clip, every_frame=True)
    with pytest.raises(GpuFault, match="reported a damaged picture"):
        next(decoder.frames(clip))


def test_depth_tiny_and_trimmed_clips_and_a_change_of_size_stay_on_the_cpu(sample_houses, clip, tmp_path):
    def rewritten(change):
        with av.open(str(clip.path)) as source, av.open(content := io.BytesIO(), "w", format="mp4") as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            for packet in (change(packet) for packet in source.demux(video=0) if packet.size):
                packet.stream = stream
                output.mux(packet)
        return Clip(clip.path, content.getvalue())

    def trimmed(packet):
        packet.pts, packet.dts = packet.pts - 3 * 1280, packet.dts - 3 * 1280
        return packet

    def with_another_header(packet):
        unit = b"\x67" + packets_for_gpu(trial_clip(0)).header
        longer = av.Packet(len(unit).to_bytes(4) + unit + bytes(packet))
        longer.pts, longer.dts, longer.time_base = packet.pts, packet.dts, packet.time_base
        return longer if packet.pts == 20 * 1280 else packet

    write_video(tmp_path / "tiny.mp4", decoded_frames(clip), (32, 32), 15, Codec("libx264", "yuv420p", {}))
    depth = Clip(STORED[2].video(sample_houses, f"{WRIST}_depth"))
    assert packets_for_gpu(rewritten(lambda packet: packet))
    for each in (depth, Clip(tmp_path / "tiny.mp4"), rewritten(trimmed), rewritten(with_another_header)):
        assert packets_for_gpu(each) is None


def test_living_processes_take_the_gpus_in_turn(stand_in, tmp_path):
    code = "from molmo_assets.video.decoders import *; print(load_decoder('nvdec').gpu, flush=True); input()"
    env = os.environ | {"STAND_IN_GPUS": "2", "TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    options = {"env": env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(4)]
    taken = sorted(int(worker.stdout.readline()) for worker in workers)
    for worker in workers:
        worker.communicate("\n")
    assert taken == [0, 0, 1, 1]
    assert {"decoder 0", "decoder 1"} <= set(stand_in.logged())


@pytest.mark.skipif(bool(find_spec("PyNvVideoCodec")), reason="the gpu extra is installed")
def test_without_the_library_choosing_loads_nothing_and_starts_nothing():
    code = (
        "import subprocess, sys; subprocess.run = None; from molmo_assets.video.choice import *; "
        "print(choose_decoder('auto').why, {'av', 'numpy'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed == "Decoder: pyav, which is what auto means. set()\n"
    for use in (choose_decoder, load_decoder):
        with pytest.raises(UsageError, match=r"pip install '\.\[gpu\]'"):
            use("nvdec")
        with pytest.raises(UsageError, match="Did you mean 'nvdec'"):
            use("nvdek")


@pytest.mark.skipif(not find_spec("decord") or gpus.count_gpus() > 0, reason="needs decord's wheel and no GPU")
def test_decords_wheel_is_refused_for_the_gpu():
    found = {each.name: each for each in available_decoders()}
    assert [name for name, each in found.items() if each.usable] == ["pyav", "decord"]
    assert all(bool(each.remedy) != each.usable for each in found.values())
    with pytest.raises(UsageError, match=r"built without CUDA.*-DUSE_CUDA=ON"):
        choose_decoder("decord-gpu")


def test_decord_gpu_sends_only_colour_to_the_device(clip, sample_houses, monkeypatch):
    """decord's CPU reader stands in for its CUDA one."""
    decord, asked = pytest.importorskip("decord"), []
    from molmo_assets.video.gpu.decord import DecordGpuDecoder

    monkeypatch.setattr(decord, "gpu", lambda gpu: asked.append(gpu) or decord.cpu())
    for camera in (WRIST, f"{WRIST}_depth"):
        assert len(list(DecordGpuDecoder(3).frames(Clip(STORED[2].video(sample_houses, camera))))) == 52
    assert asked == [3]
    monkeypatch.undo()
    with pytest.raises(GpuFault):
        DecordGpuDecoder(99).scan(clip, every_frame=True)
