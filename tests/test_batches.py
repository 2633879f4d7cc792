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
from trainmark.training.torchapi import tensors_in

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
    "stacked images and boxes": lambda ids: (torch.stack(equal_images(ids)), [vector(i, i) for i in ids]),
    "targets first": lambda ids: (targets(ids), images(ids)),
    "grey images": each(lambda i: image(i)[:1]),
    "pairs": each(lambda i: (image(i), target(i))),
    "pairs with a label": each(lambda i: (image(i, equal=True), i)),
    "arrays": each(lambda i: image(i).numpy()),
    "collated": collated(lambda i: (image(i, equal=True), i, f"n{i}")),
    "collated sequences": collated(lambda i: (torch.full((4, 2), float(i)),) * 2),
    "collated views": collated(lambda i: ([image(i, equal=True)] * 2, i)),
    "collated columns": collated(lambda i: [float(i + k) for k in range(8)]),
    "collated dicts": collated(lambda i: ({"ids": vector(i)}, {"ids": vector(i)})),
    "collated point clouds": collated(lambda i: (torch.full((9, 3), float(i)),) * 4),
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
        again = reader.read(part)
        assert again.samples == len(ids) and plain(again.take(slice(0, 1))) == plain(make(ids[:1]))
        checksums.append(again.checksum())
    assert sum(checksums) == pytest.approx(whole.checksum()) and (whole.checksum() > 0 or kind == "arrays")
    assert plain(whole.take(torch.tensor([3, 0]))) == plain(make([3, 0]))


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


# Each has its number of samples, and the lengths of its tensors once two samples are taken.
FIELDS = {
    "a mask": (ones((8, 4), (8, 4), (4, 4)), 8, [2, 2, 4]),
    "unlabelled samples": (ones((8, 4), (56, 4)), 8, [2, 56]),
    "point clouds": (ones((16, 100, 3)) * 4, 16, [2] * 4),
    "tasks": ([{"x": torch.ones(8, 5), "y": torch.ones(8)} for _ in range(4)], 8, [2] * 8),
    "zipped loaders": ([ones((8, 4), (8,)), ones((6, 4), (6,))], 8, [2, 2, 6, 6]),
    "matrices": (ones((8, 16)) * 6, 8, [2] * 6),
    "three sequences": (ones((3, 10, 5)) * 2, 3, [2, 2]),
    "crops": (ones((8, 3, 8, 8)) * 6, 8, [2] * 6),
    "a mask in a pair": ([torch.ones(8, 4), ones((8, 4), (4, 4))], 8, [2, 2, 4]),
    "views and labels": ([ones((3, 8, 8)) * 2, torch.ones(3)], 3, [2, 2, 2]),
}


@pytest.mark.parametrize("kind", FIELDS)
def test_a_list_holds_fields_unless_it_shows_otherwise(kind):
    (batch, samples, lengths), reader = FIELDS[kind], BatchReader()
    whole = reader.read(batch)
    whole.refuse_to_cut_colours()
    part = whole.take(slice(0, 2))
    assert whole.samples == samples and list(map(len, tensors_in(part))) == lengths
    assert reader.read(part).samples == 2 and not reader.read(part).sample_lists

    def loss(model, batch):
        seen.append(len(tensors_in(batch)))
        return model.weight.sum()

    model, seen = nn.Linear(1, 1), []
    trainer = Trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), loss=loss, accumulate=2)
    trainer.step(trainer.share(batch))
    assert trainer.metrics.samples == samples and seen == [len(lengths)] * 2


@pytest.mark.parametrize("samples", [2, 3])
@pytest.mark.parametrize("kind", ["images", "equal images", "dicts", "pairs"])
def test_a_few_images_are_refused_unless_something_has_their_number(kind, samples):
    batch = BATCHES[kind](range(samples))
    with pytest.raises(UsageError, match="a list of their indices"):
        BatchReader().read(batch).refuse_to_cut_colours()
    assert BatchReader().read((batch, range(samples))).samples == samples


def test_a_models_arguments_are_fields():
    assert BatchReader(spread=True).read(equal_images(range(8))).samples == 3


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
        if trainer.world_size > 1:
            with pytest.raises(UsageError, match="colour images"):
                trainer.share(images(range(2)))
        else:
            assert len(trainer.share(images(range(2)))) == 2
        return *losses, trainer.metrics.samples

    assert launch(work, ranks=2)[1] == pytest.approx(work(), rel=1e-5) and work()[-1] == 7
