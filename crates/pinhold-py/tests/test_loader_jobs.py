"""Short real jobs, which must have the same losses under pinhold's loader as under torch's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lightning")

import accelerate
import datasets
import lightning
import numpy as np
import torch
from PIL import Image
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import pinhold
from support import PATIENCE
from training import Points, linear, losses

# The frameworks warn about each other, and about this machine's few cores.
pytestmark = pytest.mark.filterwarnings("default")


def test_an_image_folder(tmp_path, arena):
    values = np.random.default_rng(0)
    for index in range(24):
        (folder := tmp_path / "abc"[index % 3]).mkdir(exist_ok=True)
        Image.fromarray(values.integers(0, 256, (80, 90, 3), np.uint8)).save(
            folder / f"{index}.jpg"
        )
    decode = v2.Compose([v2.Resize((72, 72)), v2.ToImage()])
    augment = v2.Compose([v2.RandomCrop(64), v2.RandomHorizontalFlip()])

    def job(kind, dataset):
        loader = kind(dataset, batch_size=8, shuffle=True, num_workers=2)
        return losses(loader, lambda batch: (batch[0].flatten(1)[:, ::50][:, :200] / 255, batch[1]))

    augmented = ImageFolder(tmp_path, v2.Compose([decode, augment]))
    expected = job(data.DataLoader, augmented)
    assert job(pinhold.DataLoader, augmented) == expected
    decoded = ImageFolder(tmp_path, decode)
    cached = pinhold.CachedDataset(decoded, arena, transform=augment)
    assert job(pinhold.DataLoader, cached) == expected
    cached = pinhold.CachedDataset(decoded, arena)
    assert job(pinhold.DataLoader, cached) == job(data.DataLoader, decoded)


def test_hugging_face_datasets(arena):
    points = Points()
    table = datasets.Dataset.from_dict({"x": points.inputs, "y": points.labels})

    def job(kind, dataset):
        shuffle = not isinstance(dataset, data.IterableDataset)
        loader = kind(dataset, 16, shuffle=shuffle, num_workers=2)
        return losses(loader, lambda batch: (batch["x"], batch["y"]))

    rows = table.with_format("torch")
    expected = job(data.DataLoader, rows)
    assert job(pinhold.DataLoader, rows) == expected
    assert job(pinhold.DataLoader, pinhold.CachedDataset(rows, arena)) == expected
    stream = table.to_iterable_dataset(num_shards=4).with_format("torch")
    assert job(pinhold.DataLoader, stream) == job(data.DataLoader, stream)


class Classifier(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.make_loader, self.model, self.losses = make_loader, linear(), []

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch, _):
        loss = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def predict_dataloader(self):
        return self.make_loader()

    def predict_step(self, batch, _):
        return batch[0]


def test_lightning(arena):
    """To predict, Lightning makes a new loader from the attributes of the one that it is given."""

    def job(kind, dataset, **more):
        lightning.seed_everything(1, workers=True)
        options = {"shuffle": True, "num_workers": 2, "persistent_workers": True, **more}
        model = Classifier(lambda: kind(dataset, batch_size=32, **options))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet)
        trainer.fit(model)
        inputs = torch.cat(trainer.predict(model))
        assert type(trainer.predict_dataloaders) is kind and len(model.losses) == 9
        assert hasattr(trainer.predict_dataloaders, "device") == bool(more)
        return model.losses, inputs.tolist()

    cached = pinhold.CachedDataset(Points(), arena)
    expected = job(data.DataLoader, Points())
    assert job(pinhold.DataLoader, cached) == expected
    assert job(pinhold.DataLoader, cached, device="cpu") == expected


def test_accelerate(arena):
    """Accelerate makes a loader of its own, which takes over the `collate_fn`."""

    def job(kind, **options):
        loader = kind(Points(), 32, shuffle=True, num_workers=2, **options)
        return losses(accelerate.Accelerator(cpu=True).prepare(loader))

    expected = job(data.DataLoader)
    assert job(pinhold.DataLoader) == expected
    assert job(data.DataLoader, collate_fn=pinhold.Collate(arena)) == expected


def test_ddp(tmp_path):
    program = Path(__file__).with_name("training.py")
    ranks = [subprocess.Popen([sys.executable, program, tmp_path, rank]) for rank in "01"]
    try:
        assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first["pinhold"] == first["torch"] != second["torch"] == second["pinhold"]
    assert len(pinhold.Arena("ddp")) >= len(Points())
