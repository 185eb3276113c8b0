"""NVIDIA Cosmos's wdinfo shards, or the folders of its two kinds of post-training."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import orjson

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import UsageError
from molmo_assets.core.geometry import quaternions_xyzw, without_sign_jumps
from molmo_assets.formats import archives, droid
from molmo_assets.formats.base import Check, Finished, Format, Group, Pack, Part, Sample
from molmo_assets.formats.cosmos import annotations, checking
from molmo_assets.formats.cosmos.layout import EXTENSIONS, loose_path
from molmo_assets.formats.description import ListedEpisodes
from molmo_assets.formats.repacking import repack_tars
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.io.documents import write_document
from molmo_assets.recipe.settings import Export
from molmo_assets.transforms.views import CameraView, ExportedEpisode, FrameCache

_ASPECT_RATIOS = ((16, 9), (4, 3), (1, 1), (3, 4), (9, 16))
_STOCK_MIN_FRAMES, _STOCK_MIN_SECONDS, _STOCK_FPS = 121, 4, (10, 60)
_POST_TRAINING_FRAMES = 93
_TRAIN = "torchrun --nproc_per_node=8 -m scripts.train --config=cosmos_predict2/_src/predict2"
_EXPERIMENTS = {
    "folder": "configs/video2world/config.py -- experiment=predict2_video2world_training_2b_cosmos_nemo_assets",
    "action": "action/configs/action_conditioned/config.py -- "
    "experiment=ac_reason_embeddings_rectified_flow_2b_256_320 '~dataloader_train.dataloaders'",
}


class Cosmos(Format):
    needs = frozenset({"poses"})
    keys = frozenset({"depth", "video", "layout"})
    scanned = ("videos/*.mp4", "wdinfo.json", "annotation/*.json")
    conventions: ClassVar = {
        "sample": "one episode from one camera; each key has its own tree of tars, paired by position",
        "camera": "a line per frame: fx fy cx cy qx qy qz qw tx ty tz, world to camera",
        "action": "float32 (rows, D); row i is taken from frame i",
        "caption": "qwen2p5_7b_caption, the field that Cosmos reads, holds the task instruction",
    }

    def __init__(self, settings: Export) -> None:
        super().__init__(settings)
        for key in sorted(settings.changed().keys() & {"action", "state", "depth"}) if self._is_annotated else ():
            raise UsageError(f"{key}: `layout: action` holds video and the hand's states alone. Remove the key.")

    @property
    def _is_annotated(self) -> bool:
        return self.settings.layout == "action"

    def prepare(self, episode: Episode, cameras: Sequence[str] | None, frame_cache: FrameCache) -> ExportedEpisode:
        exported = super().prepare(episode, cameras, frame_cache)
        if not self._is_annotated:
            return exported
        annotations.hand_states(exported)
        return replace(exported, views=sorted(exported.views, key=lambda view: droid.rank_of(view.camera.name)))

    def _annotated(self, exported: ExportedEpisode, scratch: Scratch) -> Sample:
        key, transcode = exported.episode.ref.id, self.settings.video == "transcode"
        names = {view.camera.name: loose_path("video", _key_of(exported, view)) for view in exported.views}
        members = {f"annotation/{key}.json": scratch.put(orjson.dumps(annotations.annotation(exported, names)))}
        for view in exported.views:
            video = view.video(scratch.new_path(), exported.fps, transcode=transcode, keyframe_every=8)
            members[names[view.camera.name]] = Blob.of_file(video)
        is_short = len(exported.at_frames(exported.state)) < annotations.CLIP_FRAMES
        why = f"they have fewer than {annotations.CLIP_FRAMES} steps (lower its num_action_per_chunk)"
        return Sample(key, scratch.put_members(members), facts={"dropped_for": why if is_short else None})

    def convert(self, exported: ExportedEpisode, scratch: Scratch) -> list[Sample]:
        if self._is_annotated:
            return [self._annotated(exported, scratch)]
        action = scratch.put(archives.npy_bytes(exported.at_frames(exported.action))) if exported.has_actions else None
        return [self._sample(exported, view, action, scratch) for view in exported.views]

    def _sample(self, exported: ExportedEpisode, view: CameraView, action: Blob | None, scratch: Scratch) -> Sample:
        key = _key_of(exported, view)
        camera = scratch.put(_camera_lines(view))
        video = view.video(scratch.new_path(), exported.fps, transcode=self.settings.video == "transcode")
        members = {
            "video": Blob.of_file(video),
            "metas": scratch.put(_metas(exported, view)),
            "camera": camera,
        } | ({"action": action} if action else {})
        bucket = _aspect_folder(*view.size)
        for name, (channels, dtype, frames) in self._per_pixel(view).items():
            bucket += f"-{name}"
            shape = (exported.frames, *view.size[::-1], *channels)
            members[name] = archives.write_stacked_npz(scratch.new_path(), name, shape, frames, dtype)
        if self.settings.layout == "folder":
            members["metas"] = scratch.put(exported.caption(view).encode())
            members = {loose_path(name, key): blob for name, blob in members.items()}
        return Sample(key, scratch.put_members(members), bucket, {"dropped_for": self._why_cosmos_drops(exported)})

    def _per_pixel(self, view: CameraView) -> dict[str, tuple[tuple[int, ...], str, Iterable[Any]]]:
        fields: dict[str, tuple[tuple[int, ...], str, Iterable[Any]]] = {}
        if self.settings.depth and view.camera.has_depth:
            fields["depth"] = (), "<f4", view.depths()
        if view.mask(0) is not None:
            fields["mask"] = (), "|u1", map(view.mask, view.times)
        if view.flow(0) is not None:
            fields["flow"] = (2,), "<f4", map(view.flow, view.times)
        return fields

    def pack(self, samples: Sequence[Sample], folder: Path, stem: str) -> Pack:
        if self.settings.layout != "shards":
            return super().pack(samples, folder, stem)
        members = {sample.key: sample.members.members() for sample in samples}
        checksums = {}
        for name in members[samples[0].key]:
            file = f"{samples[0].bucket}/{name}/{stem}.tar"
            checksums[file] = archives.write_tar(
                folder / file, ((f"{key}.{EXTENSIONS[name]}", held[name]) for key, held in members.items())
            )
        return Pack(files := list(checksums), [files[0]] * len(samples), {"tar": f"{stem}.tar"}, checksums)

    @property
    def shares_files(self) -> bool:
        return self.settings.layout == "shards"

    def repack(self, parts: Sequence[Part], folder: Path, stem: str) -> Pack:
        return repack_tars(parts, folder, stem)

    def finish(self, group: Group) -> Finished:
        tars: dict[str, dict[str, int]] = defaultdict(dict)
        dropped: Counter[str | None] = Counter()
        for pack in group.packs():
            for facts, count in pack.sample_facts:
                dropped[facts["dropped_for"]] += count
            if "tar" in pack.facts:
                tars[pack.bucket][pack.facts["tar"]] = pack.samples
        for bucket, counts in tars.items():
            wdinfo = {
                "root": str(group.folder / bucket),
                "data_list": list(counts),
                "total_key_count": sum(counts.values()),
                "chunk_size": max(counts.values()),
            }
            write_document(group.folder / bucket / "wdinfo.json", wdinfo, indent=True)
        warnings = [
            f"Cosmos's stock loader would silently drop {count} of {dropped.total()} clips: {why}."
            for why, count in dropped.items()
            if why
        ]
        wdinfos = [f"{bucket}/wdinfo.json" for bucket in sorted(tars)]
        return Finished(dict.fromkeys(wdinfos), {"wdinfo": wdinfos}, warnings)

    def warnings(self, folder: Path, group: Mapping[str, Any]) -> list[str]:
        roots = {path: Path(json.loads(path.read_bytes())["root"]) for path in map(folder.joinpath, group["wdinfo"])}
        return [
            f"{path} has moved, but Cosmos will still look in {root}. Export again here, or edit its root."
            for path, root in roots.items()
            if root.resolve() != path.parent.resolve()
        ]

    def opening_code(self, folder: Path) -> str:
        if self.settings.layout != "shards":
            return f"import pathlib; videos = sorted(pathlib.Path({str(folder)!r}).glob('videos/*.mp4'))"
        return f"from molmo_assets import ShardDataset; data = ShardDataset({str(folder)!r})"

    def training_command(self, group: Mapping[str, Any]) -> str | None:
        if self.settings.layout == "shards":
            return None
        paths = annotations.OVERRIDES if self._is_annotated else {"dataset_dir": "$DATA"}
        # The shell spreads the braces: the sampler has a copy of the data set's settings.
        dataset = f"dataloader_{'{train,val}' if self._is_annotated else 'train'}.{{dataset,sampler.dataset}}"
        overrides = " ".join(f"{dataset}.{key}=\"'{path}'\"" for key, path in paths.items())
        return f"{_TRAIN}/{_EXPERIMENTS[self.settings.layout]} {overrides}"

    def training_notes(self, group: Mapping[str, Any]) -> list[str]:
        if self.settings.layout == "shards":
            listings = ", ".join(f"`{name}`" for name in group["wdinfo"])
            return [f"In Cosmos, list {listings} as a video data set, and build it with `embedding_type=None`."]
        return ["Cosmos validates on this same folder, until you give `dataloader_val` another."] * self._is_annotated

    def checks(self, folder: Path, group: Mapping[str, Any], episodes: ListedEpisodes) -> Iterator[Check]:
        return checking.checks(folder, group, episodes, self.settings)

    def _why_cosmos_drops(self, exported: ExportedEpisode) -> str | None:
        if self.settings.layout == "folder":
            is_short = exported.frames <= _POST_TRAINING_FRAMES
            return "they are too short, with no more than 93 frames (lower its num_frames)" if is_short else None
        if not _STOCK_FPS[0] <= exported.fps <= _STOCK_FPS[1]:
            return "they are outside 10 to 60 fps (change its min_fps or max_fps)"
        if exported.frames < max(_STOCK_MIN_FRAMES, _STOCK_MIN_SECONDS * exported.fps):
            return "they are too short, under 121 frames or 4 s (lower its num_video_frames and min_duration)"
        return None if exported.instruction else "their episodes have no instruction, so the caption is empty"


def _key_of(exported: ExportedEpisode, view: CameraView) -> str:
    return f"{exported.episode.ref.id}-{view.camera.name.replace('.', '_')}"


def _aspect_folder(width: int, height: int) -> str:
    """Cosmos reads the aspect ratio from the path of wdinfo.json, and knows only a few."""
    wide, high = min(_ASPECT_RATIOS, key=lambda ratio: abs(math.log(ratio[0] / ratio[1] * height / width)))
    return f"aspect_ratio_{wide}_{high}"


def _metas(exported: ExportedEpisode, view: CameraView) -> bytes:
    # Cosmos takes any other field of a window for a caption style, and fails on it.
    window = {"start_frame": 0, "end_frame": exported.frames, "qwen2p5_7b_caption": exported.caption(view)}
    return orjson.dumps(
        {
            "framerate": exported.fps,
            "nb_frames": exported.frames,
            "width": view.size[0],
            "height": view.size[1],
            "t2w_windows": [window],
            "episode_id": exported.episode.ref.id,
            "camera": view.camera.name,
            "robot": exported.episode.robot,
            "success": exported.episode.success,
        }
    )


def _camera_lines(view: CameraView) -> bytes:
    pose = view.camera_from_world()
    numbers = np.hstack([view.intrinsics(), without_sign_jumps(quaternions_xyzw(pose[:, :3, :3])), pose[:, :3, 3]])
    line = " ".join(["%.9g"] * numbers.shape[1]) + "\n"
    return (line * len(numbers) % tuple(numbers.ravel().tolist())).encode()
