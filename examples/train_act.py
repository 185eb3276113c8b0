"""Trains LeRobot's ACT straight from episodes. Run it in LeRobot's environment, after `pip install ./slim` there.

molmo-assets demo --no-ui
python examples/train_act.py molmo-home --config FrankaPickAndPlaceOmniCamConfig
"""

import argparse
from itertools import islice
from typing import Any

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.act.processor_act import make_act_pre_post_processors
from torch.utils.data import DataLoader

from molmo_assets import EpisodeDataset

CAMERAS = {"wrist": "wrist*", "exterior": "*"}
SIZE, CHUNK = (96, 160), 16
IMAGENET = {"mean": [[[0.485]], [[0.456]], [[0.406]]], "std": [[[0.229]], [[0.224]], [[0.225]]]}


def as_lerobot_batch(batch: dict[str, Any]) -> dict[str, Any]:
    """ACT sees one step, so the history's axis goes."""
    pictures = {
        f"observation.images.{name}": each[:, -1].permute(0, 3, 1, 2) / 255 for name, each in batch["images"].items()
    }
    return pictures | {
        "observation.state": batch["state"][:, -1],
        "action": batch["action"],
        "action_is_pad": batch["action_is_pad"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a home, a folder of houses, or a repo")
    parser.add_argument("--config")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", help="a folder for the checkpoint")
    options = parser.parse_args()
    torch.manual_seed(0)

    dataset = EpisodeDataset(
        options.source, config=options.config, cameras=CAMERAS, size=SIZE, horizon=CHUNK, epochs=None, on_error="skip"
    )
    pictures = [f"observation.images.{name}" for name in CAMERAS]
    config = ACTConfig(
        input_features={key: PolicyFeature(FeatureType.VISUAL, (3, *SIZE)) for key in pictures}
        | {"observation.state": PolicyFeature(FeatureType.STATE, (len(dataset.state_names),))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (len(dataset.action_names),))},
        chunk_size=CHUNK,
        n_action_steps=CHUNK,
        pretrained_backbone_weights=None,  # Remove this line to start from ImageNet's, which are downloaded.
    )
    stats = {"observation.state": dataset.stats["state"], "action": dataset.stats["action"]} | dict.fromkeys(
        pictures, IMAGENET
    )
    tensors = {key: {name: torch.tensor(own[name]) for name in ("mean", "std")} for key, own in stats.items()}
    policy, (before, after) = ACTPolicy(config).to(config.device), make_act_pre_post_processors(config, tensors)
    optimizer = config.get_optimizer_preset().build(policy.get_optim_params())

    loader = DataLoader(dataset, batch_size=8, num_workers=1)
    for step, batch in enumerate(islice(dataset.track(loader), options.steps)):
        loss, _ = policy(before(as_lerobot_batch(batch)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")
    for part in (policy, before, after) if options.out else ():
        part.save_pretrained(options.out)


if __name__ == "__main__":
    main()
