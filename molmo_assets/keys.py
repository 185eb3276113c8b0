"""What names an episode, an action, a check and a decoder. Commands that start quickly need these, and not numpy."""

from dataclasses import dataclass
from typing import Literal

from molmo_assets.digests import fingerprint

ActionKey = Literal["joint_pos", "joint_pos_rel", "commanded_action", "ee_pose", "ee_twist"]
VideoCheck = Literal["structure", "sampled", "full"]
DecoderName = Literal["auto", "pyav", "decord", "decord-gpu", "nvdec"]


@dataclass(frozen=True, order=True)
class EpisodeKey:
    """All six fields are needed: house, batch and trajectory numbers recur in other parts."""

    config: str
    split: str
    part: int
    house: str
    batch: str
    traj: int

    @property
    def id(self) -> str:
        return fingerprint(self.config, self.split, self.part, self.house, self.batch, self.traj)[:16]
