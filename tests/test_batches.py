"""Which parts of a batch are its samples."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import default_collate
from users import launch

from trainmark import Trainer, UsageError
from trainmark.training.batches import BatchReader

Pair = namedtuple("Pair", "images targets")


@dataclass(frozen=True)
class Fields:
    inputs: torch.Tensor
    names: list[str]


def image(i, equal=False):
    return torch.full((3, 8 if equal else 8 + i, 8), float(i))


def target(i, boxes=None):
    return {"boxes": torch.full((i % 3 if boxes is None else boxes, 4), float(i)), "id": torch.tensor(i)}


def each(make):
    return lambda ids: [make(i) for i in ids]


def collated(make):
    return lambda ids: default_collate([make(i) for i in ids])


def vector(i, length=5):
    return torch.full((length,), float(i))


images, targets, equal_images = each(image), each(target), each(lambda i: image(i, equal=True))
# Each makes a batch of the samples with these numbers.
BATCHES = {
    "images and targets": lambda ids: (images(ids), targets(ids)),
    "zipped": lambda ids: tuple(zip(*[(image(i), target(i)) for i in ids], strict=True)),
    "namedtuple": lambda ids: Pair(images(ids), targets(ids)),
    "images and masks": lambda ids: [images(ids), [image(i)[:1] for i in ids]],
    "noisy and clean": lambda ids: (equal_images(ids), equal_images(ids)),
    "three boxes each": lambda ids: (equal_images(ids), [{"boxes": target(i, 3)["boxes"]} for i in ids]),
    "images": images,
    "equal images": equal_images,
    "images and labels": lambda ids: (equal_images(ids), torch.tensor(ids)),
    "images and names": lambda ids: {"images": images(ids), "names": [f"n{i}" for i in ids]},
    "stacked images and targets": lambda ids: (torch.stack(equal_images(ids)), targets(ids)),
    "dicts": each(lambda i: {"image": image(i), "width": 8, "target": target(i)}),
    "dicts of tokens": each(lambda i: {"input_ids": vector(i), "labels": vector(i)}),
    "pairs": each(lambda i: (image(i), target(i))),
    "pairs with a label": each(lambda i: (image(i, equal=True), i)),
    "waveforms": each(lambda i: vector(i, 5 + i)),
    "channels last": each(lambda i: image(i, equal=True).permute(1, 2, 0)),
    "arrays": each(lambda i: image(i).numpy()),
    "collated": collated(lambda i: (image(i, equal=True), i, f"n{i}")),
    "collated sequences": collated(lambda i: (torch.full((4, 2), float(i)),) * 2),
    "collated views": collated(lambda i: ([image(i, equal=True)] * 2, i)),
    "collated columns": collated(lambda i: [float(i + k) for k in range(8)]),
    "collated dicts": collated(lambda i: ({"ids": vector(i)}, {"ids": vector(i)})),
    "mask": lambda ids: (torch.stack([vector(i) for i in ids]), torch.ones(7, 7)),
    "tokenizer": lambda ids: UserDict(ids=torch.tensor(ids), text=[f"n{i}" for i in ids], mask=torch.ones(7)),
    "dataclass": lambda ids: Fields(torch.tensor(ids), [f"n{i}" for i in ids]),
}


def plain(batch):
    if isinstance(batch, torch.Tensor | np.ndarray):
        return tuple(batch.shape), batch.tolist()
    if isinstance(batch, dict | UserDict | Fields):
        return {key: plain(part) for key, part in (vars(batch) if type(batch) is Fields else batch).items()}
    return [plain(part) for part in batch] if isinstance(batch, list | tuple) else batch


@pytest.mark.parametrize("kind", BATCHES)
def test_a_part_of_a_batch_is_the_batch_of_those_samples(kind):
    make, reader = BATCHES[kind], BatchReader()
    whole = reader.read(make(range(10)))
    assert whole.samples == 10
    checksums = []
    for span in (slice(0, 1), slice(1, 3), slice(3, 6), slice(6, 10)):
        ids = list(range(10))[span]
        part = whole.take(span)
        assert plain(part) == plain(make(ids)) and type(part) is type(whole.batch)
        for again in (reader.read(part, len(ids)), reader.read(part)):
            assert again.samples == len(ids) and plain(again.take(slice(0, 1))) == plain(make(ids[:1]))
        checksums.append(again.checksum())
    assert sum(checksums) == pytest.approx(whole.checksum()) and (whole.checksum() > 0 or kind == "arrays")
    assert plain(whole.take(torch.tensor([3, 0]))) == plain(make([3, 0]))


# DataLoader makes just such lists of pairs and triplets, so two or three of these are read as fields.
LIKE_FIELDS = ("dicts of tokens", "channels last")


@pytest.mark.parametrize(
    ("kind", "samples"),
    [(kind, n) for kind in BATCHES for n in (2, 3, 4, 6) if n > 3 or kind not in LIKE_FIELDS],
)
def test_a_small_first_batch_is_read_right_or_refused(kind, samples):
    ids = list(range(1, samples + 1))
    try:
        layout = BatchReader().read(BATCHES[kind](ids))
        assert (layout.samples, plain(layout.take(slice(1, 2)))) == (samples, plain(BATCHES[kind]([2])))
    except UsageError as error:
        assert "could be its samples or its fields" in str(error) and samples < 4


def test_a_list_that_could_be_either_is_refused_until_something_tells():
    spectrograms = [torch.ones(80, 10 + i) for i in range(8)]
    with pytest.raises(UsageError, match="list of the samples' indices"):
        BatchReader().read(spectrograms)
    assert BatchReader().read((spectrograms, range(8))).samples == 8
    assert BatchReader(spread=True).read(spectrograms).samples == 80


@pytest.mark.ranks
def test_ranks_that_share_lists_of_images_train_as_one_process_does():
    class Detector(nn.Linear):
        def forward(self, images, targets):
            found = super().forward(torch.stack([each.mean((1, 2)) for each in images]))
            return (found[:, 0] - torch.stack([each["boxes"].sum() for each in targets])).square().mean()

    def work():
        torch.manual_seed(0)
        model = Detector(3, 1)
        trainer = Trainer(model, torch.optim.SGD(model.parameters(), lr=1e-3), accumulate=2)
        losses = [trainer.step(trainer.share(BATCHES["zipped"](range(7)))) for _ in range(3)]
        trainer.check_memory_balance()
        assert len(trainer.share(equal_images(range(8)))) == 8 // trainer.world_size
        return *losses, trainer.metrics.samples

    assert launch(work, ranks=2)[1] == pytest.approx(work(), rel=1e-5) and work()[-1] == 7
