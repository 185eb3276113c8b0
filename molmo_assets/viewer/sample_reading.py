"""One sample of an export, read from the files that its trainer reads and from no others."""

import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from molmo_assets.core.clips import Clip, Stretch
from molmo_assets.formats.cosmos.layout import EXTENSIONS, loose_path
from molmo_assets.formats.lerobot.schema import INDEX_COLUMNS
from molmo_assets.io.storage import Location
from molmo_assets.io.tars import LocalTar, members
from molmo_assets.loaders.shards.decoding import camera_lines, jpeg, named_arrays, npy, npz
from molmo_assets.sources.radym.contents import parse_exr
from molmo_assets.video.pyav import decoded_frames
from molmo_assets.viewer.finding import Record
from molmo_assets.viewer.plots import Series, series_of
from molmo_assets.viewer.streams import Stills, Stream, View

_WINDOW_MEMBER = re.compile(r"(?P<label>\w+)\.\((?P<time>-?\d+),(?P<cam>\d+)\)")
_CAMERA_LINE = ("focal_x", "focal_y", "centre_x", "centre_y", *(f"q_{a}" for a in "xyzw"), *(f"t_{a}" for a in "xyz"))
_HAND = ("hand_x", "hand_y", "hand_z", "turn_roll", "turn_pitch", "turn_yaw")
_DEPTH_LEVELS = 4095


@dataclass(frozen=True)
class Stored:
    """Where a sample lies."""

    folder: Path
    """Of its group."""
    group: Record
    settings: Record
    episode: Record
    key: str
    file: str
    """The one to look in first, below `folder`."""

    def path(self, name: str) -> Path:
        """An export's own lists name its files, and an export may have come from anyone."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"it names {name}, which is outside its folder")
        return self.folder / name


@dataclass
class Contents:
    views: list[View] = field(default_factory=list)
    states: list[Series] = field(default_factory=list)
    actions: list[Series] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    instruction: str | None = None
    steps: int = 0
    """0 where the videos tell."""

    def add_video(self, name: str, clip: Clip) -> None:
        self.views.append(View(name, False, partial(Stream.open, clip, is_depth=False)))
        self.fields[name] = "video"

    def add_stills(self, name: str, clip: Clip, count: int, arrays: Callable[[], Any], *, is_depth: bool) -> None:
        self.views.append(View(name, is_depth, partial(Stills.of, clip, count, arrays)))
        first = next(iter(arrays()))
        self.fields[f"{name} depth" if is_depth else name] = f"{first.dtype} {(count, *first.shape)}"

    def add_array(self, name: str, values: NDArray[Any], dimensions: Sequence[str] | None = None) -> None:
        (self.actions if name.startswith("action") else self.states).append(series_of(name, values, dimensions))
        self.fields[name] = _described(values)


def _lerobot(stored: Stored) -> Contents:
    info, index = json.loads(stored.path("meta/info.json").read_bytes()), stored.episode["episode_index"]
    listed = _lerobot_episode(stored, index) if info["codebase_version"] != "v2.1" else {}

    def path(template: str, owner: str, **more: str) -> Path:
        place = {name: listed.get(f"{owner}/{name}") for name in ("chunk_index", "file_index")}
        chunk = index // info["chunks_size"]
        return stored.path(info[template].format(episode_index=index, episode_chunk=chunk, **place, **more))

    rows = pq.read_table(path("data_path", "data"), filters=pc.field("episode_index") == index)
    contents = Contents(steps=len(rows), instruction=_lerobot_task(stored, rows["task_index"][0].as_py()))
    for name, feature in info["features"].items():
        if feature["dtype"] == "video":
            start_s, end_s = (listed.get(f"videos/{name}/{end}_timestamp") for end in ("from", "to"))
            stretch = Stretch(start_s, end_s) if start_s is not None and end_s is not None else None
            clip = Clip(path("video_path", f"videos/{name}", video_key=name), stretch=stretch)
            if farthest_m := feature.get("info", {}).get("video.depth_max"):
                depths = partial(_linear_depths, clip, farthest_m)
                contents.add_stills(name.removesuffix("_depth"), clip, len(rows), depths, is_depth=True)
            else:
                contents.add_video(name, clip)
                contents.fields[name] = f"video {(len(rows), *feature['shape'])}"
        elif (values := np.array(rows[name].to_pylist())).dtype.kind == "U":
            contents.fields[name] = ", ".join(dict.fromkeys(values.tolist()))
        elif name in (*INDEX_COLUMNS, "timestamp"):
            contents.fields[name] = " to ".join(dict.fromkeys(f"{end:.10g}" for end in values[[0, -1]].round(4)))
        else:
            names = feature["names"] if isinstance(feature.get("names"), list) else None
            contents.add_array(name, values.astype(feature["dtype"]), names)
    return contents


def _lerobot_episode(stored: Stored, index: int) -> Record:
    for path in sorted(stored.folder.glob("meta/episodes/*/*.parquet")):
        names = [name for name in pq.read_schema(path).names if not name.startswith("stats/")]
        for row in pq.read_table(path, columns=names, filters=pc.field("episode_index") == index).to_pylist():
            return dict(row)
    raise ValueError(f"meta/episodes lists no episode {index}")


def _lerobot_task(stored: Stored, task_index: int) -> str:
    if (lines := stored.path("meta/tasks.jsonl")).exists():
        tasks = list(map(json.loads, lines.read_bytes().splitlines()))
    else:
        tasks = pq.read_table(stored.path("meta/tasks.parquet")).to_pylist()
    return str({each["task_index"]: each["task"] for each in tasks}[task_index])


def _linear_depths(clip: Clip, farthest_m: float) -> Iterator[NDArray[np.float32]]:
    return (frame.to_ndarray().astype(np.float32) * (farthest_m / _DEPTH_LEVELS) for frame in decoded_frames(clip))


def _webdataset(stored: Stored) -> Contents:
    by_label: dict[tuple[str, int], dict[int, bytes]] = defaultdict(dict)
    for name, content in _members_of(stored.path(stored.file), stored.key).items():
        if member := _WINDOW_MEMBER.match(name):
            by_label[member["label"], int(member["cam"])][int(member["time"])] = content
    contents, tar = Contents(), Clip(stored.path(stored.file))
    for (label, cam), by_time in sorted(by_label.items(), key=lambda each: (each[0][1], each[0][0] != "rgb")):
        camera, blobs = stored.group["cameras"][cam], [by_time[time] for time in sorted(by_time)]
        if label in ("rgb", "depth"):
            arrays = partial(map, jpeg if label == "rgb" else npz, blobs)
            contents.add_stills(camera, tar, len(blobs), arrays, is_depth=label == "depth")
        elif label == "language":
            contents.instruction = npz(blobs[0])
        elif label == "lowdim":
            steps = list(map(named_arrays, blobs))
            contents.instruction = steps[0].pop("language")
            _add_steps(contents, stored, camera, steps)
        elif label in ("action", "pose", "intrinsics", "timestep", "is_pad"):
            rows = [row for _, row in sorted(npz(blobs[0]).items())]
            named = (
                {"action": r["action"], "action_is_pad": r["is_pad"]} if label == "action" else {label: r} for r in rows
            )
            _add_steps(contents, stored, camera, list(named))
        elif label != "time_cam":
            contents.fields[f"{label} of {camera}"] = f"{len(blobs)} members"
    return contents


def _add_steps(contents: Contents, stored: Stored, camera: str, steps: Sequence[Mapping[str, Any]]) -> None:
    """Of an action chunk, the plot has the first action."""
    contents.steps = len(steps)
    for name in steps[0]:
        values = np.stack([step[name] for step in steps])
        if name in ("action", "state") and name not in contents.fields:
            contents.add_array(name, values[:, 0] if name == "action" else values, stored.group[f"{name}_names"])
        if name == "timestep":
            contents.fields[name] = f"{values[0]} to {values[-1]}"
        elif name != "time_cam":
            contents.fields[f"{name} of {camera}" if name in ("pose", "intrinsics") else name] = _described(values)


def _cosmos(stored: Stored) -> Contents:
    contents, layout = Contents(), stored.settings["layout"]
    if layout == "action":
        annotation = json.loads(stored.path(stored.file).read_bytes())
        contents.instruction = annotation["texts"][0]
        for video in annotation["videos"]:
            contents.add_video(video["camera"], Clip(stored.path(video["video_path"])))
        contents.add_array("state", np.array(annotation["state"]), _HAND)
        contents.add_array("continuous_gripper_state", np.array(annotation["continuous_gripper_state"]), ["gripper"])
        return contents
    held = {}
    for name in EXTENSIONS:
        beside = loose_path(name, stored.key) if layout == "folder" else stored.file.replace("/video/", f"/{name}/")
        if (path := stored.path(beside)).exists() or name in ("video", "metas", "camera"):
            held[name] = path.read_bytes() if layout == "folder" else _members_of(path, stored.key)[EXTENSIONS[name]]
    camera, clip = stored.key.partition("-")[2], Clip(stored.path(stored.file), held.pop("video"))
    contents.add_video(camera, clip)
    metas = held.pop("metas")
    contents.instruction = (
        metas.decode() if layout == "folder" else json.loads(metas)["t2w_windows"][0]["qwen2p5_7b_caption"]
    )
    contents.add_array("camera", camera_lines(held.pop("camera")), _CAMERA_LINE)
    if "action" in held:
        contents.add_array("action", npy(held.pop("action")), stored.group["action_names"])
    if "depth" in held:
        depths = npz(held.pop("depth"))
        contents.add_stills(camera, clip, len(depths), lambda: depths, is_depth=True)
    contents.fields |= {name: _described(npz(content)) for name, content in held.items()}
    return contents


def _radym(stored: Stored) -> Contents:
    contents = Contents()
    for view, camera in enumerate(stored.group["cameras"]):
        contents.add_video(camera, Clip(stored.path(f"views/{view}/rgb/{stored.key}.mp4")))
        for path in sorted(stored.folder.glob(f"views/{view}/*/{stored.key}.*")):
            name = path.parent.name
            if name == "caption":
                contents.instruction = contents.instruction or path.read_text("utf-8")
            elif name == "depth":
                depths = list(_zipped_depths(path))
                contents.add_stills(camera, Clip(path), len(depths), partial(iter, depths), is_depth=True)
            elif name != "rgb":
                about = (
                    _described(named_arrays(path.read_bytes())["data"]) if path.suffix == ".npz" else path.suffix[1:]
                )
                contents.fields[f"{name} of {camera}"] = about
    if stored.group["action_names"]:
        for name, values in named_arrays(stored.path(f"action/{stored.key}.npz").read_bytes()).items():
            contents.add_array(name, values, stored.group[f"{name}_names"])
    return contents


def _zipped_depths(path: Path) -> Iterator[NDArray[Any]]:
    with zipfile.ZipFile(path) as archive:
        yield from (parse_exr(archive.read(name), "Z")[0] for name in archive.namelist())


def _members_of(path: Path, key: str) -> dict[str, bytes]:
    """By name after the key. A sample's members lie together."""
    tar, found = LocalTar(Location.of(path)), dict[str, bytes]()
    try:
        for name, offset, size in members(tar):
            if name.startswith(f"{key}."):
                found[name.removeprefix(f"{key}.")] = tar.read(offset, size)
            elif found:
                break
    finally:
        tar.rest()
    if not found:
        raise ValueError(f"{path.name} does not hold it")
    return found


def _described(values: NDArray[Any]) -> str:
    return f"{values.dtype} {values.shape}"


READERS: Mapping[str, Callable[[Stored], Contents]] = {
    "lerobot": _lerobot,
    "webdataset": _webdataset,
    "cosmos": _cosmos,
    "radym": _radym,
}
