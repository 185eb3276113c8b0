import json

import pytest

from molmo_assets import EpisodeDataset
from molmo_assets.demo.sample import FRANKA
from tests.support.hubs import REPO
from tests.support.truth import FRANKA_TRAIN, STORED, WRIST, read_joint_mark, read_mark

torch_data = pytest.importorskip("torch.utils.data")
DataLoader = torch_data.DataLoader
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Length of IterableDataset")
OPTIONS = {"config": FRANKA, "cameras": {"main": WRIST}, "on_error": "skip"}


def marks(batch):
    found = [read_joint_mark(state[0, 0]) for state in batch["state"]]
    assert [read_mark(pictures[0].numpy())[::2] for pictures in batch["images"]["main"]] == found
    return found


@pytest.mark.parametrize(("source", "context"), [("folder", "spawn"), ("hub", "fork")])
def test_ranks_and_workers_get_each_step_once(sample_houses, hub, tmp_path, source, context):
    seen, skipped = [], 0
    for rank in range(2):
        place = {"rank": rank, "world_size": 2, "cache_dir": tmp_path}
        dataset = EpisodeDataset(REPO if source == "hub" else sample_houses, **OPTIONS, **place)
        assert isinstance(dataset, torch_data.IterableDataset) and dataset.fps == pytest.approx(1000 / 66)
        loader = DataLoader(dataset, batch_size=16, num_workers=2, multiprocessing_context=context, timeout=120)
        seen += [mark for batch in loader for mark in marks(batch)]
        skipped += dataset.skipped
    # The sample's other fault is in the shoulder's video.
    assert sorted(seen) == [
        (serial, step) for serial in sorted({*FRANKA_TRAIN, 4}) for step in range(STORED[serial].motion.steps - 2)
    ]
    assert skipped == 1


def test_even_ranks_resume_at_the_very_next_batch(sample_houses):
    def made(rank=0):
        dataset = EpisodeDataset(sample_houses, **OPTIONS, rank=rank, world_size=2, even="pad")
        return dataset, DataLoader(dataset, batch_size=16, num_workers=2, persistent_workers=True)

    def run(dataset, loader):
        for _ in range(dataset.epoch, 2):
            yield from ((marks(batch), json.dumps(dataset.state_dict())) for batch in dataset.track(loader))

    whole, (dataset, loader) = list(run(*made())), made()
    assert [len(batch) for batch, _ in whole] == [len(batch) for batch, _ in run(*made(1))]
    assert whole[0][0] != whole[len(whole) // 2][0]
    for done in (2, 7, len(whole) - 4):
        dataset.load_state_dict(json.loads(whole[done][1]))
        assert list(run(dataset, loader)) == whole[done + 1 :]
