"""Gathers all that the episode page says."""

from dataclasses import dataclass, replace
from pathlib import Path

from molmo_assets.io.home import Home
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.base import Remains
from molmo_assets.viewer.finding import EpisodeQuery, Found, Record, find_episode
from molmo_assets.viewer.lineage import Lineage, trace
from molmo_assets.viewer.mosaic import Mosaic, make_mosaic
from molmo_assets.viewer.plots import Series, action_series, state_series

_NO_RECIPE = "No recipe of this home holds it now, so its files and exports cannot be found. Run its recipe again."


@dataclass(frozen=True)
class SampleFacts:
    title: str
    key: str
    fields: dict[str, str]
    """By name, its type and shape, or its text."""


@dataclass(frozen=True)
class EpisodeReport:
    wanted: EpisodeQuery
    row: Record
    lineage: Lineage
    mosaic: Mosaic
    states: list[Series]
    actions: list[Series]
    notes: list[str]
    """What cannot be shown, and why. Each tile of the film has its own."""
    sample: SampleFacts | None = None
    """Where the pictures and plots are an export's, and not the source's."""

    @property
    def verdict(self) -> str:
        return {True: "valid", False: "invalid", None: "not validated"}[self.row["valid"]]

    @property
    def warnings(self) -> list[str]:
        return self.notes + [tile.problem for tile in self.mosaic.tiles if tile.problem]


def report_on(home: Home, name: str, recipe: str | None = None) -> EpisodeReport:
    """`name` is an episode's id or the start of it, or an exported sample's key or member name."""
    wanted = EpisodeQuery.parse(name)
    return report_of(home, wanted, find_episode(home, wanted.id_prefix, recipe))


def report_of(home: Home, wanted: EpisodeQuery, found: Found) -> EpisodeReport:
    lineage, unread = trace(home, found)
    episode, problems = found.jobs[0].source.salvage(found.row) if found.jobs else (None, [_NO_RECIPE])
    notes = [*found.notes, *problems, *unread]
    if wanted.sample and not any(wanted.sample in export.keys for export in lineage.exports):
        notes.append(f"No export has a sample {wanted.sample} now. This is the episode that its key names.")
    if episode is None:
        return EpisodeReport(wanted, found.row, lineage, Mosaic([], 0, b""), [], [], notes)
    episode, absent = _without_absent_cameras(episode, found)
    states, actions = state_series(episode), action_series(episode)
    return EpisodeReport(wanted, found.row, lineage, make_mosaic(episode), states, actions, notes + absent)


def _without_absent_cameras(episode: Remains, found: Found) -> tuple[Remains, list[str]]:
    """A video that was never asked for, or went with all the others, is no fault of the episode."""
    absent = {name for name, camera in episode.cameras.items() if not any(map(Path.is_file, camera.videos))}
    if absent and len(absent) == len(episode.cameras):
        return replace(episode, cameras={}), ["There are no pictures, because none of its videos is on disk."]
    for job in found.jobs:
        absent -= set(cameras_for(job.recipe.cameras, episode.robot) or episode.cameras)
    kept = {name: camera for name, camera in episode.cameras.items() if name not in absent}
    note = f"Not on disk, and in no recipe's `cameras`: {', '.join(sorted(absent))}."
    return replace(episode, cameras=kept), [note] if absent else []
