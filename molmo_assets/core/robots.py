"""The robots of the data set, and the order of their move groups in a flat vector."""

from collections.abc import Iterable, Mapping

MOVE_GROUPS = {
    "franka": ("arm", "gripper"),
    "rby1": ("base", "torso", "left_arm", "right_arm", "left_gripper", "right_gripper", "head"),
}
UNKNOWN_ROBOT = "unknown"
_TELLING_WIDTHS = {"franka": {"arm": 7, "gripper": 2}, "rby1": {"torso": 6, "left_arm": 7, "right_arm": 7}}


def robot_with(widths: Mapping[str, int], stated_name: str | None = None) -> str:
    """The robot with these joints in each move group. Other robots have the same, so a stated name must agree."""
    for robot, telling in _TELLING_WIDTHS.items():
        if telling.items() <= widths.items() and robot in (stated_name or robot).lower():
            return robot
    return UNKNOWN_ROBOT


def in_vector_order(robot: str, groups: Iterable[str]) -> list[str]:
    """The robot's own groups in their fixed order, then any others by name."""
    known, present = MOVE_GROUPS.get(robot, ()), set(groups)
    return [group for group in known if group in present] + sorted(present - set(known))


def is_gripper(group: str) -> bool:
    return group.endswith("gripper")


def is_arm(group: str) -> bool:
    return group.endswith("arm")


def measured_joint(robot: str, group: str) -> int | None:
    """For a group that takes a command of one number: the joint that follows it."""
    return 0 if is_gripper(group.removesuffix("_closure")) else {("rby1", "torso"): 1}.get((robot, group))
