"""The example trains ACT from EpisodeDataset, and LeRobot loads what it saves: `act.py HOUSES CONFIG OUT`."""

import re
import subprocess
import sys
from pathlib import Path

import torch
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors

houses, config, out = sys.argv[1:]
example = Path(__file__).parents[2] / "examples/train_act.py"
printed = subprocess.check_output(
    [sys.executable, example, houses, "--config", config, "--steps", "12", "--out", out], text=True
)
losses = list(map(float, re.findall(r"loss (\S+)", printed)))
assert len(losses) == 12 and losses[-1] < losses[0] / 2, losses

policy = ACTPolicy.from_pretrained(out)
before, after = make_pre_post_processors(policy.config, out)
seen = {key: torch.zeros(feature.shape) for key, feature in policy.config.input_features.items()}
action = after(policy.select_action(before(seen)))
assert action.shape == (1, 8) and action.isfinite().all()
print(f"ACT from EpisodeDataset: loss {losses[0]:.1f} to {losses[-1]:.1f}, and its checkpoint loads")
