"""A small policy's held-out loss when trained in EpisodeDataset's order, against a full shuffle of the same steps.

The task is made to punish poor mixing: each episode has a goal of its own, and a hand that moves smoothly towards it by
way of another point, so that neighbouring steps are nearly alike. Only the order comes from the loader.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.measure import Figures
from molmo_assets.loaders.episodes.order import Order, Row
from molmo_assets.loaders.shares import WorkerSlot

EPISODES, HELD_OUT, BATCH, WIDTH, SEEDS = 256, 256, 64, 128, 5
_LANE_BYTES = 13_500_000
"""Two cameras at the released size."""
_Array = NDArray[np.float32]


def _episode(random: np.random.Generator) -> tuple[_Array, _Array]:
    """What the policy sees, and the joints' targets a little later."""
    steps, (start, thing, bowl) = random.integers(49, 413), random.uniform(-1, 1, (3, 3))
    progress = np.linspace(0, 1, steps)
    hand = np.stack(
        [np.interp(progress, [0, 0.4, 0.5, 0.9], own) for own in zip(start, thing, thing, bowl, strict=True)], 1
    )
    joints, is_closed = (
        np.sin(hand @ np.random.default_rng(0).normal(size=(3, 7))),
        (progress > 0.45) & (progress < 0.95),
    )
    rows = np.column_stack([joints, is_closed])
    later = rows[np.minimum(np.arange(steps) + steps // 12, steps - 1)]
    seen = np.hstack([rows, np.tile([*thing, *bowl], (steps, 1))])
    return seen.astype(np.float32), (5 * (later - rows)).astype(np.float32)


def _held_out_loss(train: Sequence[_Array], test: Sequence[_Array], order: NDArray[np.intp], seed: int) -> float:
    """Two hidden layers, by Adam with a cosine decay."""
    random, sizes = np.random.default_rng(seed), [train[0].shape[1], WIDTH, WIDTH, train[1].shape[1]]
    layers = [(random.normal(size=(a + 1, b)) * (2 / a) ** 0.5).astype(np.float32) for a, b in pairwise(sizes)]
    means, squares = ([np.zeros_like(each) for each in layers] for _ in range(2))

    def forward(seen: _Array) -> list[_Array]:
        values = [seen]
        for layer in layers:
            values.append(np.maximum(values[-1] @ layer[:-1] + layer[-1], -np.inf if layer is layers[-1] else 0))
        return values

    batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    for step, batch in enumerate(batches, 1):
        *inputs, guess = forward(train[0][batch])
        error, rate = (guess - train[1][batch]) / BATCH, 1e-3 * (1 + math.cos(math.pi * step / len(batches)))
        for layer, given, mean, square in reversed(list(zip(layers, inputs, means, squares, strict=True))):
            slope = np.vstack([given.T @ error, error.sum(axis=0)])
            error = error @ layer[:-1].T * (given > 0)
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope**2 - square)
            layer -= rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return float(np.mean((forward(test[0])[-1] - test[1]) ** 2))


def episode_mixing(*_: Path) -> Figures:
    for epochs in (1, 3, 10):
        ours, full, stored = _mean_losses(epochs)
        yield f"held-out loss after {epochs} epochs: against a full shuffle", "<= 1.05", ours / full
        yield f"the same, reading one episode after another for {epochs} epochs", "", stored / full


def _mean_losses(epochs: int) -> NDArray[np.float64]:
    losses = []
    for seed in range(SEEDS):
        random = np.random.default_rng(seed)
        episodes = [_episode(random) for _ in range(EPISODES + HELD_OUT)]
        train, test = ([*map(np.vstack, zip(*own, strict=True))] for own in (episodes[:EPISODES], episodes[EPISODES:]))
        sizes = np.array([len(seen) for seen, _ in episodes[:EPISODES]])
        order, starts = (
            Order([Row(sizes, _LANE_BYTES)], [int(sizes.sum())], True, False, seed, 10**9),
            np.cumsum(sizes) - sizes,
        )
        ours = [
            starts[piece.unit] + tick for epoch in range(epochs) for piece, tick in order.share(epoch, WorkerSlot(0, 1))
        ]
        full = np.concatenate([random.permutation(sizes.sum()) for _ in range(epochs)])
        stored = np.concatenate(
            [starts[unit] + np.arange(sizes[unit]) for _ in range(epochs) for unit in random.permutation(EPISODES)]
        )
        losses.append([_held_out_loss(train, test, np.array(each), seed) for each in (ours, full, stored)])
    return np.mean(losses, axis=0)
