import copy
import gc
import json
import subprocess
import sys
from itertools import islice

import pytest

from molmo_assets import ShardDataset
from molmo_assets.core.errors import UsageError
from tests.support.s3 import s3  # noqa: F401
from tests.support.shards import drop_or_multiply, names, write_set, write_tree

torch_data = pytest.importorskip("torch.utils.data")
DataLoader, get_worker_info = torch_data.DataLoader, torch_data.get_worker_info
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Length of IterableDataset")
ALL = sorted(names(23))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("set"), [18, 5])


@pytest.fixture(autouse=True)
def no_leftover_loaders():
    """An error keeps its loader alive in a cycle, and a forked worker that collected it would crash."""
    yield
    gc.collect()


def keys(batches):
    return [key for batch in batches for key in batch["__key__"]]


def test_more_ranks_and_workers_than_shards_get_each_sample_once(root):
    datasets = [ShardDataset(root, shuffle=4, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(key for each in datasets for key in keys(DataLoader(each, batch_size=2, num_workers=3))) == ALL


def test_evened_ranks_get_batches_of_the_same_sizes(root):
    options = {"shuffle": 4, "world_size": 3, "even": 11, "transforms": [drop_or_multiply]}
    loaders = [DataLoader(ShardDataset(root, rank=rank, **options), batch_size=4, num_workers=2) for rank in range(3)]
    assert [[len(batch["text"]) for batch in loader] for loader in loaders] == [[4, 4, 2, 1]] * 3


@pytest.mark.parametrize(("persistent", "context"), [(False, "fork"), (True, "fork"), (True, "spawn")])
def test_each_epoch_has_a_new_order_by_track_or_by_set_epoch(root, persistent, context):
    dataset = copy.deepcopy(ShardDataset(root, shuffle=4))
    loader = DataLoader(dataset, num_workers=2, persistent_workers=persistent, multiprocessing_context=context)
    orders = [keys(dataset.track(loader)) for _ in range(3)]
    assert [sorted(order) for order in orders] == [ALL] * 3
    assert len(set(map(tuple, orders))) == dataset.epoch == 3
    dataset.set_epoch(1)
    assert keys(loader) == orders[1]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (3, True), (2, False)])
def test_a_state_after_any_batch_resumes_at_the_very_next_batch(root, workers, persistent):
    def made():
        dataset = ShardDataset([root, root], weights=[1, 3], shuffle=5, transforms=[drop_or_multiply])
        return dataset, DataLoader(dataset, batch_size=7, num_workers=workers, persistent_workers=persistent)

    def run(dataset, loader):
        for epoch in range(dataset.epoch, 2):
            dataset.set_epoch(epoch)
            for batch in dataset.track(loader):
                held = batch["__key__"], batch["copy"].tolist(), batch["draw"].tolist()
                yield held, json.dumps(dataset.state_dict())

    whole = list(run(*made()))
    assert len(whole) >= 18
    dataset, loader = made()
    for done in range(0, len(whole), 1 if persistent or not workers else 5):
        dataset.load_state_dict(json.loads(whole[done][1]))
        assert list(run(dataset, loader)) == whole[done + 1 :]


def test_a_state_that_could_be_wrong_is_refused(root):
    dataset = ShardDataset(root)
    next(iter(DataLoader(dataset, num_workers=2)))
    with pytest.raises(UsageError, match=r"dataset.track\(loader\)"):
        dataset.state_dict()
    list(islice(dataset.track(DataLoader(dataset, num_workers=2, collate_fn=list)), 3))
    dataset.load_state_dict(dataset.state_dict())
    with pytest.raises(UsageError, match=r"with 2 worker\(s\), but now there are 3"):
        list(DataLoader(dataset, num_workers=3))


def test_a_collate_function_that_loses_the_cursor_is_explained(root):
    dataset = ShardDataset(root)
    with pytest.raises(UsageError, match="Keep it in your collate_fn"):
        list(dataset.track(DataLoader(dataset, num_workers=1, collate_fn=len)))


def test_a_loader_may_save_and_load_states_inside_its_workers(root):
    def with_state(sample):
        return sample["__key__"], get_worker_info().dataset.state_dict()

    def load(worker):
        get_worker_info().dataset.load_state_dict(whole[6 + worker][1])

    options = {"batch_size": None, "num_workers": 2, "collate_fn": with_state, "multiprocessing_context": "fork"}
    whole = list(DataLoader(ShardDataset(root, shuffle=5), **options))
    assert list(DataLoader(ShardDataset(root, shuffle=5), worker_init_fn=load, **options)) == whole[8:] != []


def test_what_workers_skip_is_counted(tmp_path):
    write_tree(write_set(tmp_path, [4, 4]), "text", "part/0.tar", ["s1", "s0", "s2", "s9"])
    dataset = ShardDataset(tmp_path, on_error="skip", shuffle=3)
    assert (len(keys(DataLoader(dataset, num_workers=2))), dataset.skipped) == (5, 3)


def test_workers_read_a_store_that_was_opened_before_the_fork(root, s3):  # noqa: F811
    s3.put_folder(root, "set")
    dataset = ShardDataset(f"{s3.url}/set", shuffle=4)
    held = iter(dataset)
    next(held)
    assert sorted(keys(DataLoader(dataset, num_workers=2, multiprocessing_context="fork", timeout=60))) == ALL


def test_torch_may_be_imported_afterwards_and_the_package_alone_does_not_import_it(root):
    code = f"""
import sys, molmo_assets
assert "torch" not in sys.modules
dataset = molmo_assets.ShardDataset({str(root)!r})
from torch.utils.data import DataLoader
assert len(list(DataLoader(dataset, num_workers=2))) == 23
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
