"""Trains a tiny policy, from a picture to the action taken from it.

molmo-assets demo --no-ui
python examples/train_policy.py molmo-home/exports/demo/webdataset/train/franka-pick_and_place
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from molmo_assets import ShardDataset


def steps(window: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A few frames of the first camera. Seeding from the sample keeps a resumed run the same."""
    frames = np.random.default_rng(window["__seed__"]).permutation(len(window["action"]))[:4]
    for frame in frames:
        yield {"picture": window["rgb"][0, frame, ::4, ::4].copy(), "action": window["action"][frame, 0]}


def main(root: str, epochs: int = 12) -> None:
    torch.manual_seed(0)
    dataset = ShardDataset(root, keys=["rgb", "action"], shuffle=100, transforms=[steps])
    loader = DataLoader(dataset, batch_size=16, num_workers=2, persistent_workers=True)
    width = len(next(iter(dataset))["action"])
    policy = nn.Sequential(
        nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, width)
    )
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)

    for epoch in range(epochs):
        losses = []
        for batch in dataset.track(loader):
            pictures = batch["picture"].permute(0, 3, 1, 2) / 255
            loss = nn.functional.mse_loss(policy(pictures), batch["action"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
