"""The robots of the data set, and the order of their move groups in a flat vector."""

from collections.abc import Collection, Iterable

MOVE_GROUPS = {
    "franka": ("arm", "gripper"),
    "rby1": ("base", "torso", "left_arm", "right_arm", "left_gripper", "right_gripper", "head"),
}
UNKNOWN_ROBOT = "unknown"

_TELLING_GROUPS = {"franka": {"arm", "gripper"}, "rby1": {"torso", "left_arm", "right_arm"}}


def robot_with(groups: Collection[str]) -> str:
    """The robot whose joint positions come in these move groups."""
    return next((robot for robot, telling in _TELLING_GROUPS.items() if telling <= set(groups)), UNKNOWN_ROBOT)


def in_vector_order(robot: str, groups: Iterable[str]) -> list[str]:
    """The robot's own groups in their fixed order, then any others by name."""
    known, present = MOVE_GROUPS.get(robot, ()), set(groups)
    return [group for group in known if group in present] + sorted(present - set(known))


def is_gripper(group: str) -> bool:
    return group.endswith("gripper")
