"""Reads a tar of windows as its trainer does: by the counts and cameras in the members' names."""

import re
from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path

import simplejpeg

from molmo_assets.formats.base import Mismatch, expect
from molmo_assets.io.tars import read_tar

_MEMBER = re.compile(r"[^.]+\.(?P<label>\w+)\.\(-?\d+,(?P<cam>\d+)\)(\.\(-?\d+,\d+\))?\.(?P<count>\d+)\.(jpg|png|npz)")
_JPEG_HEADER_BYTES = 1024
_PER_FRAME = ("rgb", "depth", "mask", "language", "lowdim")


def check_tar(path: Path, keys: list[str], cameras: int) -> None:
    found = []
    for key, members in groupby(read_tar(path, _JPEG_HEADER_BYTES), key=lambda member: member[0].partition(".")[0]):
        found.append(key)
        stated: Counter[int] = Counter()
        per_frame: dict[str, Counter[int]] = defaultdict(Counter)
        for name, content in members:
            if not (parts := _MEMBER.fullmatch(name)):
                raise Mismatch(f"{name} is not a member's name")
            stated[int(parts["count"])] += 1
            if parts["label"] in _PER_FRAME:
                per_frame[parts["label"]][int(parts["cam"])] += 1
            if name.endswith(".jpg"):
                simplejpeg.decode_jpeg_header(content)
        expect(f"{key}: the member count in its names", list(stated), [stated.total()])
        frames = max((count for by_camera in per_frame.values() for count in by_camera.values()), default=0)
        for label, by_camera in per_frame.items():
            expect(
                f"{key}: the number of {label} members by camera",
                dict(by_camera),
                dict.fromkeys(range(cameras), frames),
            )
    expect("the list of samples", found, keys)
