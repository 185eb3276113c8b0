"""A `map` to start from, for the message that refuses an export. Nothing here is ever applied by itself."""

from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from molmo_assets.core.vectors import Vectors
from molmo_assets.formats import droid
from molmo_assets.formats.lerobot.like.mapping import MAIN_FEATURES, UNDECIDED
from molmo_assets.formats.lerobot.like.ranges import Range, as_text
from molmo_assets.formats.lerobot.like.template import Template
from molmo_assets.transforms.dimensions import columns_of, is_of_gripper

_SAME_SHAPE = 1.05


def differ_in_shape(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return not 1 / _SAME_SHAPE <= one[0] * other[1] / (one[1] * other[0]) <= _SAME_SHAPE


def proposed_map(
    template: Template,
    given: Mapping[str, Any],
    sizes: Mapping[str, tuple[int, int]],
    ours: Mapping[str, Vectors],
    ranges: Mapping[tuple[str, str], Range],
) -> str:
    """As YAML, with what was `given`. `sizes` are those of our cameras."""
    lines = ["map:", *_cameras(template, given, sizes)]
    for key, names in template.vectors.items():
        stated, vectors = given.get(key), ours.get(MAIN_FEATURES.get(key, ""))
        if stated is not None and not (isinstance(stated, dict) and stated.keys() <= {*names}):
            lines.append(f"  {_entry(key, stated)}")
            continue
        lines.append(f"  {_entry(key, None).removesuffix(' null')}")
        for name, partner in _partners(names, vectors.names if vectors else ()).items():
            source = (stated or {}).get(name, partner)
            notes = [f"yours {as_text(ranges[key, name])}"] if (key, name) in ranges else []
            if vectors and source in vectors.names:
                values = columns_of(vectors, [source])
                notes.append(f"ours {as_text((values.min(), values.max()))}")
            lines.append(f"    {_entry(name, source)}" + f"  # {', '.join(notes)}" * bool(notes))
    return "\n".join(lines)


def _cameras(template: Template, given: Mapping[str, Any], sizes: Mapping[str, tuple[int, int]]) -> Iterator[str]:
    free = [name for name in sorted(sizes, key=droid.rank_of) if name not in given.values()]
    for key, stream in template.streams.items():
        stated = given.get(key) or next((name for name in sizes if key.endswith(f".{name}")), None)
        source = stated or next((name for name in free if droid.is_on_wrist(name) == droid.is_on_wrist(key)), UNDECIDED)
        free = [name for name in free if name != source]
        must_fit = isinstance(source, str) and source in sizes and differ_in_shape(sizes[source], stream.size)
        yield f"  {_entry(key, {'from': source, 'fit': 'crop'} if must_fit else source)}"


def _partners(theirs: tuple[str, ...], ours: tuple[str, ...]) -> dict[str, str]:
    """By name; or else grippers with grippers, and the rest in order if there are as many."""
    joints, own_joints = ([name for name in names if not is_of_gripper(name)] for names in (theirs, ours))
    grippers, own_grippers = ([name for name in names if is_of_gripper(name)] for names in (theirs, ours))
    if not grippers and len(joints) == len(own_joints) + 1:
        grippers = [joints.pop()]
    found = dict(zip(joints, own_joints, strict=True)) if len(joints) == len(own_joints) else {}
    if len({name.rpartition("_")[0] for name in own_grippers}) == 1:
        found |= zip(grippers, own_grippers, strict=False)
    return {name: name if name in ours else found.get(name, UNDECIDED) for name in theirs}


def _entry(key: str, value: Any) -> str:
    return yaml.safe_dump({key: value}, default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]
