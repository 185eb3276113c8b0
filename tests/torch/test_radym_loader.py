import os

import numpy as np
import pytest

from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.loaders.radym import RadymDataset
from tests.support import truth
from tests.support.radym import Marked, read_quarters, write_collection

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_each_video_once_after_the_parent_has_read(tmp_path, start):
    fields = ["rgb", "mask", "depth", "world_from_camera", "caption"]
    dataset = RadymDataset(write_collection(tmp_path), num_views=-1, window=5, fields=fields)
    dataset.set_epoch(3)
    expected = {truth.read_mark(sample["rgb"][0]) for sample in dataset}
    loader = torch.utils.data.DataLoader(dataset, 2, True, num_workers=2, multiprocessing_context=start, timeout=200)
    firsts = []
    for batch in loader:
        assert (batch["depth"].shape, batch["world_from_camera"].shape) == ((2, 5, 96, 144), (2, 5, 4, 4))
        for pictures, masks, frames in zip(batch["rgb"].numpy(), batch["mask"].numpy(), batch["frames"], strict=True):
            marks = list(map(truth.read_mark, pictures))
            assert marks == list(map(read_quarters, masks))
            assert [mark[2] for mark in marks] == frames.tolist()
            firsts.append(marks[0])
    assert sorted(firsts) == sorted(expected)
    assert len(firsts) == 6


def test_a_workers_error_keeps_its_kind_and_names_the_file(tmp_path):
    Marked(1).write(tmp_path, ["rgb"])
    with pytest.raises(MolmoAssetsError, match=r"0/pose/clip1\.npz does not exist"):
        list(torch.utils.data.DataLoader(RadymDataset(tmp_path), num_workers=1))


def read_latent(root, stored):
    Marked(1, "", None).write(root, ["rgb"])
    (root / "latent").mkdir()
    torch.save(stored, root / "latent/clip1.pkl")
    return RadymDataset(root).read(0, fields="latent")["latent"]


@pytest.mark.parametrize("kind", [torch.Tensor.float, torch.Tensor.bfloat16, lambda tensor: tensor.half().numpy()])
def test_a_latent_loses_its_batch_axis(tmp_path, kind):
    latent = read_latent(tmp_path, kind(torch.arange(24).view(1, 2, 3, 2, 2)))
    assert latent.dtype == np.float32
    assert np.array_equal(latent, np.arange(24).reshape(2, 3, 2, 2))


def test_code_in_a_latent_file_does_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(MolmoAssetsError, match=r"latent/clip1\.pkl .*other than one tensor"):
        read_latent(tmp_path, MakesAFolder())
    assert not (tmp_path / "ran").exists()
