"""LeRobot data sets as a source."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, require_utf8_folder
from molmo_assets.core.keys import EpisodeRef, Recording
from molmo_assets.io.export_file import read_description
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.base import Entry, Source, Terms
from molmo_assets.sources.lerobot import checks
from molmo_assets.sources.lerobot.download_log import ROWS_FILE
from molmo_assets.sources.lerobot.episodes import Roles, StoredEpisode, episode_of, in_data_set
from molmo_assets.sources.lerobot.layout import config_and_split, find_data_sets
from molmo_assets.sources.lerobot.metadata import metadata_at
from molmo_assets.sources.lerobot.packages import read_package
from molmo_assets.sources.packages import NotOffered, Package
from molmo_assets.validation.checks import FOR_ANY_RECIPE, Rules, check_frame_count, check_length, check_steps
from molmo_assets.validation.verdicts import FileVerdicts, ScoutedFile, Verdict, with_videos_checked

if TYPE_CHECKING:
    from molmo_assets.sources.repos import Repo

_OTHER_ACTIONS = {"joint_pos_rel", "ee_pose", "ee_twist", "commanded_action"}


class LeRobotDataSets(Source):
    """An entry, a house and a recording are all one episode. Its `traj` is LeRobot's `episode_index`."""

    offers = frozenset({"actions", "repo"})
    lacks = frozenset({"depth", "intrinsics", "poses", "end_effector", "phase"}) | _OTHER_ACTIONS
    Options = Roles
    sought = "LeRobot data sets, each with its meta/info.json"

    def scan(self) -> Iterator[Entry]:
        places: dict[tuple[str, str | None], Path] = {}
        for root in find_data_sets(self.folder, self._outputs):
            require_utf8_folder(root)
            below, metadata = root.relative_to(self.folder), metadata_at(root)
            config, split = place = config_and_split(self.folder.absolute().name, below)
            if (other := places.setdefault(place, root)) != root:
                raise NotOffered("folder", f"{other} and {root} would both be the config {config}. Rename one.")
            if lack := self.options.lack(metadata.info):
                raise NotOffered("options", f"{root} {lack}")
            common = fingerprint(metadata.info.description, list(metadata.tasks.items()))
            for each, sizes in metadata.with_sizes(partial(_size_of, root)):
                yield Entry(
                    (below / each.name).as_posix(),
                    list(map(root.joinpath, each.paths)),
                    split or metadata.info.split_of(each.index),
                    config,
                    size=sum(sizes),
                    facts=(common, each),
                    shard=each.shard,
                )

    def recordings(self, package: Package) -> list[Recording]:
        path = self.folder / package.path
        return [Recording(path, package.config, package.split, package.part, path.name)]

    @property
    def repo(self) -> "Repo[Any]":
        from molmo_assets.sources.lerobot.repo import LeRobotRepo  # Workers need no client for the hub.

        return LeRobotRepo(self.options)

    def read(self, ref: EpisodeRef) -> Episode:
        return episode_of(self._stored(ref), ref, self.options)

    def describe(self, file: Recording, rules: Rules) -> FileVerdicts:
        return FileVerdicts(file, (Verdict(file.key(int(file.house.removeprefix("episode_")))),))

    def judge(self, file: Recording, verdict: Verdict, rules: Rules, *, measured: bool) -> Verdict:
        try:
            stored = self._stored(verdict.key)
            episode, fps = episode_of(stored, verdict.key, self.options), stored.description.fps
            facts = episode.robot, episode.scene, episode.success, len(episode), len(episode)
            verdict = Verdict(verdict.key, *facts, cameras=tuple(episode.cameras))
            check_length(len(episode), rules.min_steps)
            checks.check_rows(stored)
            roles = {self.options.state: episode.states["joints"], self.options.action: episode.actions["joint_pos"]}
            check_steps(episode, roles)
            verdict = replace(verdict, measures=checks.measure(episode)) if measured else verdict
            for camera in episode.choose_cameras(cameras_for(rules.cameras, episode.robot)):
                checks.check_stretch(camera, stored.placement.videos[camera.name], len(episode), fps)
                if rules.video:
                    check_frame_count(camera.clip(), episode)
                    checks.check_frame_times(camera, fps)
            return with_videos_checked(verdict, episode, rules)
        except BadEpisode as why:
            return verdict.rejected(file, why)

    def scout(self, file: Recording) -> ScoutedFile:
        (listed,) = self.describe(file, FOR_ANY_RECIPE).episodes
        verdict = self.judge(file, listed, FOR_ANY_RECIPE, measured=True)
        return ScoutedFile(FileVerdicts(file, (verdict,)), {verdict.key.traj: None})

    def terms(self, repo: str | None, names: Iterable[str]) -> Terms:
        """Those that all of its data sets state alike."""
        if repo:
            return {"licence": None, "credit": f"Made from the LeRobot data set {repo}."}
        stated = [_terms_of(root) for root in {(self.folder / name).parent for name in names}]
        return stated[0] if stated and stated.count(stated[0]) == len(stated) else super().terms(repo, names)

    def _stored(self, ref: EpisodeRef) -> StoredEpisode:
        if ref.path.name == ROWS_FILE:
            return read_package(ref.path)
        return in_data_set(ref.path.parent, ref.traj)


def _size_of(root: Path, path: str) -> int:
    return (root / path).stat().st_size if (root / path).is_file() else 0


def _terms_of(root: Path) -> Terms:
    """From the export that it is, if it is one of ours; else from its card."""
    if export := read_description(root) or read_description(root.parent):
        return {key: value if isinstance(value := export.get(key), str) else None for key in ("licence", "credit")}
    card = (root / "README.md").read_text("utf-8", "replace") if (root / "README.md").is_file() else ""
    licence = re.search(r"^license: *['\"]?([\w.+-]+)", card, re.MULTILINE)
    return {"licence": licence[1] if licence else None, "credit": None}
