"""An episode as the samples show it. The LeRobot export's own code makes its numbers and chooses its pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from random import Random

from molmo_assets.core.episode import Episode, require_cameras
from molmo_assets.core.errors import BadEpisode, Reason, UsageError
from molmo_assets.formats.lerobot import LeRobot, schema
from molmo_assets.formats.registry import load_format
from molmo_assets.loaders.episodes.options import RootOptions, SampleOptions
from molmo_assets.loaders.episodes.root import Listed, Root
from molmo_assets.loaders.stream import log
from molmo_assets.recipe.values import cameras_for
from molmo_assets.transforms.chain import transformed, with_robot
from molmo_assets.transforms.views import CameraView, ExportedEpisode, FrameCache
from molmo_assets.video.framing import Framing
from molmo_assets.video.types import VideoInfo

ONE_ROBOT = "Choose episodes of one kind, with `config` or `where`."
ALIKE = "Give one source the other's dimensions and units, with `like` and `map`."


@dataclass(frozen=True)
class Layout:
    """What all samples must agree in, for a batch to stack and for its columns to mean one thing."""

    action_names: tuple[str, ...]
    state_names: tuple[str, ...]
    sizes: Mapping[str, tuple[int, int]]
    """By camera: height and width."""
    with_depth: frozenset[str]
    fps: float
    example: str

    def require_same(self, other: "Layout", remedy_for_vectors: str) -> None:
        for what, ours, theirs, remedy in (
            ("action", self.action_names, other.action_names, remedy_for_vectors),
            ("state", self.state_names, other.state_names, remedy_for_vectors),
            ("cameras", sorted(self.sizes), sorted(other.sizes), "Name those to use in `cameras`."),
            ("pictures", dict(self.sizes), dict(other.sizes), "Give `size`."),
            ("depth", sorted(self.with_depth), sorted(other.with_depth), "Name cameras that all have depth, or none."),
        ):
            if ours != theirs:
                both = f"{ours} of {self.example} with {theirs} of {other.example}"
                raise UsageError(f"EpisodeDataset would mix the {what} {both}. {remedy}")
        if round(self.fps) != round(other.fps):
            _warn_of_rates(round(self.fps), round(other.fps))


@cache
def _warn_of_rates(one: int, other: int) -> None:
    log.warning(
        "EpisodeDataset mixes %d and %d fps, so chunks span other times. `where` can choose by fps.", one, other
    )


@dataclass(frozen=True)
class Shaped:
    exported: ExportedEpisode
    views: Mapping[str, CameraView]
    """By their names in a sample."""
    layout: Layout


class Shaper:
    def __init__(self, root: Root, options: RootOptions, samples: SampleOptions) -> None:
        self.root, self.options, self.samples = root, options, samples
        try:
            format = load_format(options.export())
        except UsageError as error:
            raise UsageError(f"EpisodeDataset: {str(error).removeprefix('EpisodeDataset: ')}") from None
        assert isinstance(format, LeRobot)
        self._format = format
        self._transforms = [*root.transforms, *(each.code(None) for each in options.transforms)]

    @property
    def identity(self) -> object:
        """All that decides which step a tick gives."""
        transforms = [(code.reference, code.options) for code in self._transforms]
        return self.root.identity, self.options.grasp_weight, transforms

    def shape(self, listed: Listed, random: Random) -> Shaped:
        """It decodes nothing. Raises BadEpisode, also for an episode that a transform leaves out."""
        stored = self.root.read(listed)
        episode = transformed(with_robot(stored, self.root.robot), self._transforms)
        on_disk = cameras_for(self.root.cameras, stored.robot)
        chosen = self._choose_cameras(episode, on_disk, random)
        names = on_disk if chosen is None else [*chosen.values()]
        if chosen == {}:  # An export needs a camera, though no sample shows it.
            names = [name for name, camera in episode.cameras.items() if camera.video.is_file()][:1]
        exported = self._format.prepare(episode, names, FrameCache(decoder="pyav"))
        if not exported.has_actions:
            raise BadEpisode(Reason.ACTIONS_MISSING, "it has no actions.")
        if chosen is None or (chosen and (self.options.preset or self.options.like)):
            views = {key.removeprefix(schema.IMAGES): view for key, view in self._format.views_by_key(exported).items()}
        else:
            by_camera = {view.camera.name: view for view in exported.views}
            views = {name: by_camera[camera] for name, camera in chosen.items()}
        if self.options.like and self.options.size:
            views = {name: _resized(view, self.options.size) for name, view in views.items()}
        with_depth = frozenset(name for name, view in views.items() if self.samples.depth and view.camera.has_depth)
        if self.samples.depth and not with_depth:
            exported.views[0].require_depth()
        sizes = {name: view.size[::-1] for name, view in views.items()}
        return Shaped(
            exported,
            views,
            Layout(exported.action.names, exported.state.names, sizes, with_depth, exported.fps, listed.ref.label),
        )

    def _choose_cameras(self, episode: Episode, on_disk: Sequence[str] | None, random: Random) -> dict[str, str] | None:
        """No camera is taken twice, and one that fits a narrower name is never given to a broader one."""
        if (wanted := self.options.cameras) is None:
            return None
        offered = [name for name in episode.cameras if on_disk is None or name in on_disk]
        fitting = {
            name: [
                camera for camera in offered if any(camera == each or fnmatchcase(camera, each) for each in patterns)
            ]
            for name, patterns in wanted.items()
        }
        chosen: dict[str, str] = {}
        for name in sorted(fitting, key=lambda name: len(fitting[name])):
            taken = set(chosen.values()).union(*(own for own in fitting.values() if set(own) < set(fitting[name])))
            if not (free := [camera for camera in fitting[name] if camera not in taken]):
                if fitting[name]:
                    raise BadEpisode(
                        Reason.CAMERA_MISSING, f"it has no camera left for '{name}', only {', '.join(offered)}."
                    )
                require_cameras(wanted[name], offered)
            chosen[name] = random.choice(free)
        return {name: chosen[name] for name in wanted}


def _resized(view: CameraView, size: tuple[int, int]) -> CameraView:
    wanted = Framing.of(VideoInfo(view.video_length, *view.size, fps=1), None, size)
    return replace(view, framing=replace(view.framing, size=wanted.size))
