"""Windows of several cameras as WebDataset tars, with members `<key>.<label>.(<t>,<cam>).<LEN>.<ext>`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.formats import archives, latents
from molmo_assets.formats.base import Check, Finished, Format, Group, Pack, Part, Sample
from molmo_assets.formats.description import ListedEpisodes
from molmo_assets.formats.repacking import repack_tars
from molmo_assets.formats.scratch import Scratch
from molmo_assets.formats.webdataset.buffers import Buffer
from molmo_assets.formats.webdataset.checking import check_tar
from molmo_assets.formats.webdataset.windows import Windows
from molmo_assets.recipe.settings import Export
from molmo_assets.transforms.views import ExportedEpisode, FrameCache


class WebDataset(Format):
    needs = frozenset({"poses"})
    keys = frozenset({"buffer", "depth", "horizon", "lowdim", "latents", "quality", "check_resolution", "seed"})
    strides_actions = False
    scanned = ("*.tar",)
    conventions: ClassVar = {
        "members": "<key>.<label>.(<t>,<cam>).<LEN>.<ext>: t is the episode's frame number, cam indexes `cameras`",
        "pose": "4x4, world to camera",
        "action": "(horizon, D) from frame t on, at the episode's own rate; past the end it holds the last real action",
        "is_pad": "padded frames repeat the nearest real one, and t counts on past either end",
    }

    def __init__(self, settings: Export) -> None:
        super().__init__(settings)
        self.buffer = Buffer.parse(settings.buffer)
        if settings.latents:
            latents.require_extra()

    @property
    def decodes(self) -> bool:
        return True

    def prepare(self, episode: Episode, cameras: Sequence[str] | None, frame_cache: FrameCache) -> ExportedEpisode:
        exported = super().prepare(episode, cameras, frame_cache)
        for view in exported.views:
            if self.settings.depth:
                view.require_depth()  # The reader rejects a sample in which only some cameras have it.
            size, wanted = view.size[::-1], self.settings.check_resolution
            if wanted and any(side not in (-1, found) for side, found in zip(wanted, size, strict=True)):
                raise BadEpisode(
                    Reason.RESOLUTION, f"{view.camera.name} gives {size[0]}x{size[1]}, not {wanted[0]}x{wanted[1]}."
                )
        return exported

    def convert(self, exported: ExportedEpisode, scratch: Scratch) -> list[Sample]:
        key, samples = exported.episode.ref.id, []
        for number, members in enumerate(Windows(exported, self.settings, self.buffer, scratch).members()):
            counted = {f"{name[:-4]}.{len(members)}{name[-4:]}": blob for name, blob in members.items()}
            samples.append(Sample(f"{key}-{number:04d}", scratch.put_members(counted)))
        return samples

    def pack(self, samples: Sequence[Sample], folder: Path, stem: str) -> Pack:
        members = ((f"{s.key}.{name}", blob) for s in samples for name, blob in s.members.members().items())
        checksum = archives.write_tar(folder / (tar := f"{stem}.tar"), members)
        return Pack([tar], [tar] * len(samples), {"tar": tar}, {tar: checksum})

    @property
    def shares_files(self) -> bool:
        return True

    def repack(self, parts: Sequence[Part], folder: Path, stem: str) -> Pack:
        return repack_tars(parts, folder, stem)

    def finish(self, group: Group) -> Finished:
        tars = {pack.facts["tar"]: pack.samples for pack in group.packs()}
        return Finished(facts={"dataset_name": self._dataset_name(group), "tars": tars})

    def _dataset_name(self, group: Group) -> str:
        """It stays out of paths, since brackets are glob characters."""
        settings, cameras = self.settings, group.kind["cameras"]

        def listed(mark: str, values: Sequence[object] | None) -> str:
            return f"{mark}[{','.join(map(str, values))}]" if values else ""

        return "".join(
            [
                f"{group.title}_buf[{settings.buffer}]",
                listed("-ctx", [0, self.buffer.length - 1] if self.buffer.length else "s"),
                listed("_cam", cameras if len(cameras) == 1 else ["ALL"]),
                listed("_resi", settings.resize),
                listed("_cropb", settings.crop),
                f"-{group.split}",
                listed("_rc", settings.check_resolution),
            ]
        )

    def opening_code(self, folder: Path) -> str:
        return f"from molmo_assets import ShardDataset; data = ShardDataset({str(folder)!r})"

    def checks(self, folder: Path, group: Mapping[str, Any], episodes: ListedEpisodes) -> Iterator[Check]:
        for file, samples in episodes.files_to_check():
            tar = folder / Path(file).name
            yield Check([tar], partial(check_tar, tar, [key for key, _ in samples], len(group["cameras"])))
