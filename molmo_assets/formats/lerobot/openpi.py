"""openpi: DROID's features with joint position actions, their norm stats, and a config that trains on them."""

from typing import Any

import numpy as np

from molmo_assets.core.stats import Summaries, Summary
from molmo_assets.core.vectors import Vectors
from molmo_assets.formats import droid
from molmo_assets.transforms.views import ExportedEpisode

ACTIONS, CHUNK_STATS = "actions", "action_chunks"
CONFIG_FILE, NORM_STATS_FILE = "openpi/config.py", "openpi/norm_stats.json"
COMMAND = (
    'uv run scripts/train.py pi05_molmobot --exp-name first --data.repo-id "$DATA" --data.assets.assets-dir "$DATA"'
)
_CONFIG = """\
# Paste this into openpi's src/openpi/training/config.py, just below the list _CONFIGS.
@dataclasses.dataclass(frozen=True)
class JointPositionDataConfig(LeRobotDROIDDataConfig):
    @override
    def create(self, assets_dirs, model_config):
        config = super().create(assets_dirs, model_config)
        joints = _transforms.make_bool_mask(7, -1)
        relative = config.data_transforms.push(
            inputs=[_transforms.DeltaActions(joints)], outputs=[_transforms.AbsoluteActions(joints)]
        )
        return dataclasses.replace(config, data_transforms=relative)


_CONFIGS.append(
    TrainConfig(
        name="pi05_molmobot",
        model=pi0_config.Pi0Config(pi05=True, action_dim=32, action_horizon={horizon}),
        data=JointPositionDataConfig(
            repo_id="the export's folder",
            assets=AssetsConfig(assets_dir="the export's folder", asset_id="openpi"),
            base_config=DataConfig(prompt_from_task=True),
        ),
        weight_loader=weight_loaders.CheckpointWeightLoader(
            "gs://openpi-assets/checkpoints/polaris/pi05_droid_jointpos_polaris/params"
        ),
        num_train_steps=20_000,
    )
)
"""


def vectors(joints: Vectors, closed: float) -> Vectors:
    names = (*droid.JOINT_NAMES, droid.GRIPPER_NAME)
    return Vectors(droid.joints_and_gripper(joints, closed), names, filled_rows=joints.filled_rows)


def columns(exported: ExportedEpisode) -> dict[str, Vectors]:
    state, action = exported.at_frames(exported.state), exported.at_frames(exported.action)
    return {
        "joint_position": Vectors(state[:, :7].astype(np.float64), droid.JOINT_NAMES),
        "gripper_position": Vectors(state[:, 7:].astype(np.float64), (droid.GRIPPER_NAME,)),
        ACTIONS: Vectors(action.astype(np.float64), exported.action.names),
    }


def chunk_summary(exported: ExportedEpisode, horizon: int) -> Summary:
    """Of what the model sees: each chunk's joints less those of its first step. The last action fills a short one."""
    state, action = exported.at_frames(exported.state), exported.at_frames(exported.action)
    chunks = action[np.minimum(np.arange(len(action))[:, None] + np.arange(horizon), len(action) - 1)]
    chunks[:, :, :7] -= state[:, None, :7]
    return Summary.of(chunks.reshape(-1, action.shape[1]))


def norm_stats(stats: Summaries) -> dict[str, Any]:
    reports = {"state": stats.by_name["state"].report(), "actions": stats.by_name[CHUNK_STATS].report()}
    wanted = ("mean", "std", "q01", "q99")
    return {"norm_stats": {name: {stat: report[stat] for stat in wanted} for name, report in reports.items()}}


def config(horizon: int) -> bytes:
    return _CONFIG.format(horizon=horizon).encode()
