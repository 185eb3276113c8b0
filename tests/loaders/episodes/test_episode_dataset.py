"""Samples are traced to the sample's h5 rows and bar codes, by readers of the tests' own."""

import json
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from itertools import islice

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

from molmo_assets import EpisodeDataset, MolmoAssetsError
from molmo_assets.core.errors import UsageError
from molmo_assets.demo.sample import FRANKA, RBY1
from molmo_assets.loaders.episodes import shaping
from tests.support import truth
from tests.support.commands import convert
from tests.support.editing import edit_scene
from tests.support.truth import FRANKA_TRAIN, SHOULDER, STORED, WRIST, read_joint_mark, read_mark

TWO = [WRIST, SHOULDER]
PLACES = {WRIST: truth.WRIST_PLACE, SHOULDER: truth.SHOULDER_PLACE}


def marks(samples):
    return [read_joint_mark(sample["state"][-1, 0]) for sample in samples]


def every_step(serials):
    return [(serial, step) for serial in sorted(serials) for step in range(STORED[serial].motion.steps - 2)]


@pytest.fixture(scope="module")
def sound(sample_houses, tmp_path_factory):
    """Serials 1, 2 and 3."""
    root = tmp_path_factory.mktemp("sound")
    shutil.copytree(STORED[1].h5(sample_houses).parent, STORED[1].h5(root).parent)
    return root


def test_a_sample_has_its_own_frames_states_and_coming_actions(sound):
    dataset = EpisodeDataset(sound, cameras=TWO, history=3, horizon=5)
    actions = {serial: STORED[serial].actions(sound).astype(np.float32) for serial in (1, 2, 3)}
    frames = {
        (serial, camera): truth.decode(STORED[serial].video(sound, camera)) for serial in actions for camera in TWO
    }
    seen = []
    for sample in dataset:
        serial, step = marks([sample])[0]
        history = [max(0, step - 2), max(0, step - 1), step]
        assert sample["step"] == step and list(sample["images"]) == TWO
        assert [read_joint_mark(row[0]) for row in sample["state"]] == [(serial, each) for each in history]
        for camera, pictures in sample["images"].items():
            assert pictures.dtype == np.uint8 and pictures.flags.c_contiguous and pictures.flags.writeable
            assert np.array_equal(pictures, [frames[serial, camera][each] for each in history])
        coming = actions[serial][step : step + 5]
        assert sample["action"].dtype == sample["state"].dtype == np.float32
        assert np.array_equal(sample["action"], [*coming, *[coming[-1]] * (5 - len(coming))])
        assert sample["action_is_pad"].tolist() == [place >= len(coming) for place in range(5)]
        seen.append((serial, step))
    assert sorted(seen) == every_step(actions) != seen
    assert len(dataset) == len(seen)
    assert dataset.action_names == (*(f"arm_{joint}" for joint in range(7)), "gripper_0")


@pytest.mark.parametrize(
    "options",
    [{"action": "ee_pose", "state": "end_effector"}, {"preset": "groot"}, {"preset": "openpi"}],
    ids=str,
)
def test_numbers_and_stats_are_those_of_the_export(sound, tmp_path, options):
    convert(
        sound,
        tmp_path,
        "lerobot",
        "--resize",
        "32x32",
        "--cameras",
        *TWO,
        *(f"--{key}={value}" for key, value in options.items()),
    )
    rows = [row for file in sorted(tmp_path.glob("data/*/*.parquet")) for row in pq.read_table(file).to_pylist()]
    ids = {row["episode_index"]: row["episode_id"] for row in pq.read_table(tmp_path / "episodes.parquet").to_pylist()}
    dataset = EpisodeDataset(sound, cameras=TWO, size=(32, 32), **options)
    samples = {(sample["episode_id"], sample["step"]): sample for sample in dataset}
    assert len(samples) == len(rows)
    for row in rows:
        sample = samples[ids[row["episode_index"]], row["frame_index"]]
        assert sample["action"][0].tolist() == row.get("action", row.get("actions"))
        assert sample["state"][0].tolist() == (
            row.get("observation.state") or [*row["joint_position"], row["gripper_position"]]
        )
    features = json.loads((tmp_path / "meta/info.json").read_text())["features"]
    assert set(sample["images"]) == {
        key.removeprefix("observation.images.") for key, each in features.items() if each["dtype"] == "video"
    }
    actions = np.array([sample["action"][0] for sample in samples.values()], np.float64)
    for name, wanted in {
        "mean": actions.mean(0),
        "std": actions.std(0),
        "min": actions.min(0),
        "max": actions.max(0),
    }.items():
        assert np.allclose(dataset.stats["action"][name], wanted, atol=1e-5)
    if options.get("preset") == "openpi":
        written = json.loads((tmp_path / "openpi/norm_stats.json").read_text())["norm_stats"]["actions"]
        assert np.allclose(dataset.stats["action_chunks"]["std"], written["std"])


def test_depth_and_cameras_go_with_the_resized_picture(sound):
    dataset = EpisodeDataset(
        sound, cameras=TWO, size=(96, 160), crop=(0, 4, 0, 0), depth=True, intrinsics=True, poses=True
    )
    samples = list(islice(dataset, 60))
    for (serial, step), sample in zip(marks(samples), samples, strict=True):
        assert list(sample["depth"]) == [WRIST] and sample["depth"][WRIST].shape == (1, 96, 160)
        assert read_mark(sample["depth"][WRIST][0], threshold=0.3) == (serial, truth.WRIST_PLACE, step)
    pictures, poses, matrices = (
        [sample[key][SHOULDER][0] for sample in samples] for key in ("images", "camera_from_world", "intrinsics")
    )
    assert (
        np.median(truth.landmark_errors(pictures, poses, [(k[0, 0], k[1, 1], k[0, 2], k[1, 2]) for k in matrices])) < 1
    )


def test_an_exterior_camera_is_drawn_for_each_episode_and_epoch(sound):
    drawn = {}
    dataset = EpisodeDataset(sound, cameras={"exterior": "*", "wrist": "wrist*"}, size=(48, 96))
    for epoch in range(8):
        dataset.set_epoch(epoch)
        for sample in islice(dataset, 6):
            serial, step = marks([sample])[0]
            assert read_mark(sample["images"]["wrist"][0]) == (serial, truth.WRIST_PLACE, step)
            seen, place, seen_step = read_mark(sample["images"]["exterior"][0])
            assert (seen, seen_step) == (serial, step)
            assert drawn.setdefault((epoch, serial), place) == place
    assert set(drawn.values()) == {0, 1, 2, 3}


def test_instructions_are_paraphrased_by_their_probabilities(houses):
    with h5py.File(STORED[8].h5(houses), "r+") as file:
        phrases = {"pickup_obj_name": [["red apple", 0.8], ["fruit", 0.2]]}
        edit_scene(file["traj_0"], task_description="Pick up the fruit", task_type="pick", referral_expressions=phrases)
    said = [
        sample["instruction"] for sample in EpisodeDataset(houses, split="val", cameras=[], paraphrase=True, epochs=10)
    ]
    assert len(set(said)) == 8
    assert np.mean(["red apple" in each for each in said]) == pytest.approx(0.8, abs=0.05)
    assert {sample["instruction"] for sample in EpisodeDataset(houses, split="val", cameras=[])} == {
        "Pick up the fruit"
    }


def test_steps_around_a_grasp_come_as_much_more_often_as_their_weight_says(sound):
    dataset = EpisodeDataset(sound, cameras=[], grasp_weight=3, epochs=12)
    counts = Counter(marks(dataset))
    assert counts.total() == 12 * len(dataset)
    gripper = STORED[1].actions(sound)[:, -1]
    turns = np.flatnonzero(np.diff(gripper)) + 1
    near = [step for step in range(len(gripper)) if any(-8 <= step - turn < 8 for turn in turns)]
    far = sorted(set(range(len(gripper))) - set(near))
    assert np.mean([counts[1, step] for step in near]) / np.mean([counts[1, step] for step in far]) == pytest.approx(
        3, rel=0.05
    )
    for sample in islice(EpisodeDataset(sound, cameras=WRIST, grasp_weight=3, history=2), 150):
        serial, step = marks([sample])[0]
        assert [read_mark(each)[::2] for each in sample["images"][WRIST]] == [
            (serial, max(0, step - 1)),
            (serial, step),
        ]


def test_sources_are_mixed_by_weight_and_each_has_its_own_arguments(sound, sample_houses):
    sources = [sound, {"path": sample_houses, "split": "val", "cameras": {"main": SHOULDER}}]
    samples = list(EpisodeDataset(sources, cameras={"main": WRIST}, size=(48, 96), weights=[1, 3]))
    shown = Counter(
        (serial == 8, place) for serial, place, _ in (read_mark(each["images"]["main"][0]) for each in samples)
    )
    assert shown.keys() == {(False, truth.WRIST_PLACE), (True, truth.SHOULDER_PLACE)}
    assert shown[True, truth.SHOULDER_PLACE] / len(samples) == pytest.approx(0.75, abs=0.005)
    assert sum(serial == 8 for serial, _ in marks(samples[:40])) in range(28, 33)


@pytest.mark.parametrize(
    "transforms", [[], [{"use": "trim_idle"}, "tests.support.transforms:every_third_step"]], ids=len
)
def test_ranks_share_the_steps_out_and_can_be_evened(sound, transforms):
    options = {"cameras": [], "transforms": transforms, "world_size": 3}
    whole = marks(EpisodeDataset(sound, cameras=[], transforms=transforms, shuffle=False))
    assert len(whole) < 100 if transforms else whole == every_step([1, 2, 3])
    assert sorted(mark for rank in range(3) for mark in marks(EpisodeDataset(sound, rank=rank, **options))) == whole
    assert [len(list(EpisodeDataset(sound, rank=rank, even=50, **options))) for rank in range(3)] == [50] * 3


def test_a_state_resumes_at_the_very_next_sample(sound):
    def made():
        cameras = {"main": "randomized*"}
        return EpisodeDataset(
            sound, cameras=cameras, size=(24, 48), history=2, paraphrase=True, grasp_weight=2, epochs=2
        )

    def facts(sample):
        return sample["episode_id"], sample["step"], sample["instruction"], sample["images"]["main"].tobytes()

    dataset, whole, states = made(), [], []
    for sample in dataset:
        whole.append(facts(sample))
        states.append(json.dumps(dataset.state_dict()))
    dataset = pickle.loads(pickle.dumps(made()))
    for done in (0, 77, len(dataset) - 1, len(dataset) + 30, len(whole) - 3):
        dataset.load_state_dict(json.loads(states[done]))
        assert list(map(facts, islice(dataset, 20))) == whole[done + 1 : done + 21]
    with pytest.raises(UsageError, match="saved with open_episodes"):
        EpisodeDataset(
            sound, cameras={"main": WRIST}, history=2, grasp_weight=2, epochs=2, memory="10MB"
        ).load_state_dict(json.loads(states[5]))


def test_a_damaged_episode_is_named_or_skipped_and_counted_once(sample_houses, caplog):
    options = {"config": FRANKA, "cameras": TWO, "size": (24, 48)}
    with pytest.raises(MolmoAssetsError, match=r"house_7 1_of_1 traj_\d\): .* pass on_error='skip'"):
        list(EpisodeDataset(sample_houses, **options))
    ranks = [EpisodeDataset(sample_houses, **options, on_error="skip", rank=rank, world_size=3) for rank in range(3)]
    assert sorted(mark for each in ranks for mark in marks(each)) == every_step(FRANKA_TRAIN)
    assert sum(each.skipped for each in ranks) == 2
    assert ranks[0].stats["state"]["count"] == len(every_step(FRANKA_TRAIN))
    assert "(frame_count)" in caplog.text and "(row_unreadable)" in caplog.text


def test_masks_are_obeyed_and_a_hole_in_a_video_costs_its_whole_episode(sample_houses):
    dataset = EpisodeDataset(sample_houses, config=RBY1, cameras="head_camera", on_error="skip")
    assert {read_mark(sample["images"]["head_camera"][0])[0] for sample in dataset} == truth.RBY1_TRAIN
    assert dataset.skipped == 1


def test_damage_that_only_decoding_shows_ends_the_episode_before_a_wrong_picture(sample_houses, tmp_path):
    shutil.copytree(STORED[8].h5(sample_houses).parent, STORED[8].h5(tmp_path).parent)
    video = STORED[8].video(tmp_path, WRIST)
    clean, stored = truth.decode(video), video.read_bytes()
    with av.open(str(video)) as container:
        packets = [(each.pos + 12, each.size - 12) for each in container.demux(video=0) if each.size > 40][1:]
    dataset, found = EpisodeDataset(tmp_path, split="val", cameras=WRIST, on_error="skip"), 0
    for start, size in packets[:20]:
        noise = np.random.default_rng(start).integers(1, 256, size, np.uint8).tobytes()
        video.write_bytes(stored[:start] + noise + stored[start + size :])
        are_right = [np.array_equal(sample["images"][WRIST][0], clean[sample["step"]]) for sample in dataset]
        assert all(are_right) or not dataset.skipped  # Some noise is a valid picture, which no decoder can tell.
        found += dataset.skipped
    assert found >= 10


def test_ranks_agree_on_damage_that_lies_before_a_later_keyframe(sample_houses, tmp_path):
    shutil.copytree(STORED[8].h5(sample_houses).parent, STORED[8].h5(tmp_path).parent)
    pictures = truth.decode(video := STORED[8].video(tmp_path, WRIST))
    with av.open(str(video), "w") as container:
        stream = container.add_stream("libx264", rate=15, options={"g": "15", "sc_threshold": "0", "bf": "0"})
        stream.height, stream.width = pictures[0].shape[:2]
        for picture in (*pictures, None):
            container.mux(stream.encode(None if picture is None else av.VideoFrame.from_ndarray(picture, "rgb24")))
    with av.open(str(video)) as container:
        start = list(container.demux(video=0))[6].pos + 5
    video.write_bytes((stored := video.read_bytes())[:start] + b"\x01" * 4 + stored[start + 4 :])
    ranks = [
        EpisodeDataset(tmp_path, split="val", cameras=WRIST, on_error="skip", rank=rank, world_size=2)
        for rank in range(2)
    ]
    assert [marks(each) for each in ranks] == [[(8, step) for step in range(6)], []]
    assert [each.skipped for each in ranks] == [0, 1]


def test_a_second_wrist_is_no_exterior_camera_and_mixed_rates_are_warned_of(sample_houses, caplog):
    dataset = EpisodeDataset(sample_houses, config=RBY1, cameras={"wrist": "wrist*", "exterior": "*"}, on_error="skip")
    for epoch in range(6):
        dataset.set_epoch(epoch)
        assert {read_mark(sample["images"]["exterior"][0])[1] for sample in islice(dataset, 3)} == {0}
    shaping._warn_of_rates.cache_clear()
    EpisodeDataset(sample_houses, config=RBY1, cameras=[], history=np.int64(2))
    assert "mixes 10 and 15 fps" in caplog.text


def test_a_pass_that_is_open_at_exit_ends_in_silence(sound):
    code = f"import molmo_assets as m; held = iter(m.EpisodeDataset({str(sound)!r})); held_too = [held, next(held), globals()]"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr == ""


def test_an_unreadable_file_counts_as_damage(houses):
    STORED[3].h5(houses).write_bytes(b"not HDF5")
    dataset = EpisodeDataset(houses, config=FRANKA, where="house = 'house_1' AND success", cameras=[], on_error="skip")
    assert (sorted(marks(dataset)), dataset.skipped) == (every_step([1]), 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"config": None}, "would mix the action .* Choose episodes of one kind"),
        ({"cameras": ["wrist_camera_zed"]}, "Did you mean 'wrist_camera_zed_mini'"),
        ({"cameras": {"one": "wrist*", "two": "wrist*"}}, "no camera left for 'two'"),
        ({"cameras": [SHOULDER], "depth": True}, "has no depth"),
        ({"config": "Franka"}, "no config 'Franka'. Choose from"),
        ({"split": "test"}, "has no split 'test'"),
        ({"where": "object = 'sofa'"}, "has no valid episode"),
        ({"where": "objekt = 'mug'"}, "objekt"),
        ({"size": (225, 224)}, "size: '225x224' is not a size"),
        ({"action": "joints"}, "action: 'joints' is not a choice"),
        ({"preset": "openpi", "action": "ee_pose"}, "sets the action"),
        ({"history": 0}, "history: it is 0"),
        ({"memory": "1,5 GB"}, "memory: the comma"),
        ({"weights": [1, 2]}, "needs 1 numbers"),
        ({"source": "no such folder"}, "neither a folder nor a repo"),
        ({"source": {"path": ".", "recipes": "x"}}, "recipes: unknown key. Did you mean 'recipe'"),
        ({"transforms": ["no_module:trim"]}, "no module no_module"),
    ],
    ids=str,
)
def test_arguments_that_fit_nothing_are_refused_at_once(sample_houses, options, words):
    with pytest.raises(UsageError, match=words):
        EpisodeDataset(**{"source": sample_houses, "config": FRANKA} | options)
