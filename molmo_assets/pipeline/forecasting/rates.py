"""What a byte of the source costs: in each export's bytes, in CPU time, and on the link.

Until a trial has measured them, the figures span the houses of Ai2's generator and the synthetic sample, with room on
both sides. docs/selection.md has the table.
"""

from dataclasses import dataclass

from molmo_assets.formats.registry import load_format
from molmo_assets.formats.webdataset.buffers import Buffer
from molmo_assets.pipeline.forecasting.ranges import Range
from molmo_assets.recipe.settings import Export, Recipe
from molmo_assets.recipe.values import Cameras

_COPIED, _ENCODED, _JPEG = Range(0.1, 1), Range(0.3, 9), Range(2, 40)
_DEPTH, _NUMBERS = Range(0, 60), Range(0, 0.4)
_ONE_CAMERA = Range(0.1, 0.7)
"""Its share of all pictures."""
_PIXELS = Range(624 * 352, 1024 * 576)
_TYPICAL_STEPS = 51, 414
_S_PER_MB = {
    "scouting": Range(0.05, 0.5),
    "structure": Range(0.01, 0.2),
    "decoding": Range(0.1, 0.8),
    "copying": Range(0.01, 0.5),
    "encoding": Range(0.3, 3),
    "depth": Range(0, 4),
}
SCOUTING_S = _S_PER_MB["scouting"] * 1e-6


@dataclass(frozen=True)
class ExportRate:
    bytes: Range
    cpu_s: Range
    is_measured: bool = False


@dataclass(frozen=True)
class Rates:
    exports: dict[str, ExportRate]
    validation_s: Range
    link: Range = Range(10e6, 125e6)  # noqa: RUF009 (it is frozen)
    """Bytes a second."""
    is_link_measured: bool = False


def assumed_rates(recipe: Recipe) -> Rates:
    checks = _S_PER_MB["structure"] + _S_PER_MB["decoding"] * _share_of(recipe.cameras) * (
        recipe.validation.video != "structure"
    )
    return Rates({export.name: _assumed(recipe, export) for export in recipe.exports}, checks * 1e-6)


def _assumed(recipe: Recipe, export: Export) -> ExportRate:
    cameras, decodes = _share_of(export.cameras or recipe.cameras), load_format(export).decodes
    is_reshaped = export.resize or export.crop or export.frame_stride > 1
    pictures = _ENCODED if export.video == "transcode" or is_reshaped else _COPIED
    repeats = Range(1, 1)
    if export.format == "webdataset":
        pictures, repeats = _JPEG, _repeats(Buffer.parse(export.buffer))
    if export.resize:
        # Smaller pictures take more bytes for each pixel.
        shares = (export.resize[0] * export.resize[1] / pixels for pixels in (_PIXELS.most, _PIXELS.least))
        pictures *= Range(next(shares), next(shares) ** 0.5 * max(1, export.resize[0] / 352))
    size = (pictures * cameras * Range(1 / export.frame_stride, 1) + _DEPTH * export.depth + _NUMBERS) * repeats
    cpu_s = _S_PER_MB["copying"] + _S_PER_MB["encoding"] * cameras * decodes + _S_PER_MB["depth"] * export.depth
    is_foreign = recipe.source.format != "molmobot" or export.options or export.like or export.preset
    if recipe.transforms or export.crop or export.latents or is_foreign:  # They may leave out any part.
        size = Range(0, size.most)
    return ExportRate(size, cpu_s * 1e-6)


def _share_of(cameras: Cameras | None) -> Range:
    counts = [len(names) for names in (cameras or {}).values()]
    return (_ONE_CAMERA * Range(min(counts), max(counts))).within(Range(0, 1)) if counts else Range(1, 1)


def _repeats(buffer: Buffer) -> Range:
    """How often a frame is stored."""
    counts = [sum(map(len, buffer.windows(steps))) / steps for steps in _TYPICAL_STEPS]
    return Range(min(counts), max(counts))
