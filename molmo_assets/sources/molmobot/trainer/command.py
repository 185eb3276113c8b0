"""The command that starts the MolmoBot trainer on prepared folders."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

_FRANKA = "--action_preset franka_joint --camera_preset franka_one_random_then_wrist"
_RBY1 = "--action_preset RBY1_multitask --camera_preset RBY1_full_with_head_gopro"


def trainer_commands(splits: Sequence[Path]) -> list[str]:
    """One for each robot. `splits` are `<config>/part<k>/<split>`, and the trainer takes the folders above them."""
    by_presets = defaultdict(list)
    for part in (split.parent for split in splits if split.name == "train"):
        is_rby1 = part.parent.name.startswith(("RBY1", "Door"))
        by_presets[_RBY1 if is_rby1 else _FRANKA].append(part)
    return [
        f"torchrun --nproc-per-node=8 launch_scripts/train_molmobot.py CHECKPOINT {presets} "
        f"--save_folder=checkpoints{'' if all(part / 'val' in splits for part in parts) else ' --no_val'} "
        f"--data_paths {shlex.join(map(str, parts))}"
        for presets, parts in by_presets.items()
    ]
