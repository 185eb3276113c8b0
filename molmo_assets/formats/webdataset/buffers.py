"""Buffer strings, such as `40s20_pad`: how an episode is cut into windows."""

import re
from dataclasses import dataclass

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError

_TOKEN = re.compile(r"_?(?:(?P<flag>pad|fixed|pl(?!\d))|(?P<name>pf|pl|cf|cl|s|p|r)(?P<number>\d{1,4})(?!\d))")
_GRAMMAR = (
    "Write N (windows of N + 1 frames) or -1 (whole episodes), then any of sK, pfK, plK, pl, cfK, _clK, _pad, "
    "_fixed, _pK and _rK, with K up to 9999, as in 40s20_pad."
)


@dataclass(frozen=True)
class Buffer:
    length: int | None
    """Frames in a window; None for the whole episode."""
    stride: int | None = None
    pad_first: int = 0
    pad_last: int = 0
    crop_first: int = 0
    crop_last: int = 0
    fills_last: bool = False
    full_only: bool = False
    random: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Buffer":
        def refuse(cause: str) -> UsageError:
            return UsageError(f"buffer: '{text[:60]}' {cause}. {_GRAMMAR}")

        if not (head := re.match(r"-1(?!\d)|\d{1,4}(?!\d)", text, re.ASCII)):
            raise refuse("does not start with a window size")
        given: dict[str, int] = {}
        position = head.end()
        while position < len(text):
            if not (token := _TOKEN.match(text, position)):
                raise refuse(f"cannot be read from '{text[position:][:20]}' on")
            name = token["name"] or {"pl": "fill"}.get(token["flag"], token["flag"])
            if name in given:
                raise refuse(f"has '{token[0]}' twice")
            given[name], position = int(token["number"] or 1), token.end()
        if 0 in (given.get("s"), given.get("r")):
            raise refuse("has a stride or a count of 0")
        if head[0] == "-1" and given.keys() - {"pf", "pl", "cf", "cl"}:
            raise refuse("asks for whole episodes, which take only pfK, plK, cfK and _clK")
        return cls(
            None if head[0] == "-1" else int(head[0]) + 1 + given.get("p", 0),
            given.get("s"),
            pad_first=given.get("pf", 0),
            pad_last=given.get("pl", 0),
            crop_first=given.get("cf", 0),
            crop_last=given.get("cl", 0),
            fills_last=bool(given.keys() & {"pad", "fill", "p"}),
            full_only=bool(given.keys() & {"fixed", "p"}),
            random=given.get("r"),
        )

    @property
    def pads(self) -> bool:
        return bool(self.pad_first or self.pad_last or self.fills_last)

    def kept(self, frames: int) -> range:
        return range(self.crop_first, frames - self.crop_last)

    def windows(self, frames: int, seed: object = 0) -> list[range]:
        """Frame numbers. Those outside `kept` are padding, and repeat the nearest kept frame."""
        if not (kept := self.kept(frames)):
            return []
        first, end = kept.start - self.pad_first, kept.stop + self.pad_last
        length = self.length or end - first
        last_full = max(first, end - length)
        if self.random:
            # Ordered by hash, which unlike `random` is the same in every version of Python.
            fitting = range(first, last_full + 1, self.stride or 1)
            starts = sorted(sorted(fitting, key=lambda start: fingerprint(seed, start))[: self.random])
        else:
            # The first window that reaches the end is the last.
            stride = self.stride or length
            starts = list(range(first, min(end, last_full + stride), stride))
        windows = [range(start, start + length if self.fills_last else min(start + length, end)) for start in starts]
        return [window for window in windows if len(window) == length or not self.full_only]
