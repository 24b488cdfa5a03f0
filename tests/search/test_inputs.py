"""Every form of model, data and batch that works with no other argument."""

import collections
import dataclasses
import itertools

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from batchfit import WorkloadError
from batchfit.data.batches import plain_signature
from tests.support.one_iterator import WithOneIterator
from tests.support.small import classifier, in_process, labelled, loss

pytestmark = pytest.mark.usefixtures("short_trials_only")

X, Y = torch.ones(4), 1
Pair = collections.namedtuple("Pair", "features label")


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Graph:
    def __init__(self, samples):
        self.x, self.y = default_collate(samples)

    def to(self, device):
        self.x, self.y = self.x.to(device), self.y.to(device)
        return self


class Forward(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = classifier()


class TwoInputs(Forward):
    def forward(self, left, right):
        return self.net(left + right)


class Keywords(Forward):
    def forward(self, x, mask=None, labels=None):
        return {"loss": loss(self.net, (x * mask, labels))}


class WholeBatch(Forward):
    def forward(self, batch):
        return self.net(batch["x"] if isinstance(batch, dict) else batch.x)


FORMS = {
    "tensor": (classifier, X, None, "model(batch); loss: mean square"),
    "pair": (classifier, (X, Y), None, "model(batch[0]); loss: cross-entropy"),
    "regression": (classifier, (X, torch.ones(3)), None, "mean squared error"),
    "two inputs": (TwoInputs, (X, X, Y), None, "model(batch[0], batch[1]); loss: cross-entropy"),
    "named tuple": (classifier, Pair(X, Y), None, "model(batch['features']); loss: cross-entropy"),
    "keywords": (
        Keywords,
        {"x": X, "mask": X, "label": Y, "id": "a"},
        None,
        "labels=batch['label']); loss: the model's own",
    ),
    "other keys": (classifier, {"image": X, "label": Y}, None, "model(batch['image']); loss: cross-entropy"),
    "whole dict": (WholeBatch, {"x": X, "y": Y}, None, "model(batch); loss: cross-entropy"),
    "dataclass": (
        classifier,
        (X, Y),
        lambda samples: Record(*default_collate(samples)),
        "model(batch['x']); loss: cross",
    ),
    "object": (WholeBatch, (X, Y), Graph, "model(batch); loss: cross-entropy"),
}


@pytest.mark.parametrize(("model", "sample", "collate", "assumed"), FORMS.values(), ids=FORMS)
def test_the_step_is_inferred_and_stated(model, sample, collate, assumed):
    result = in_process(model(), DataLoader([sample] * 12, collate_fn=collate))
    assert (result.batch_size, result.limited_by) == (12, "dataset")
    assert any(assumed in text for text in result.assumptions), result.assumptions
    assert {"optimizer: AdamW (the default)", "precision: 32-true"} <= set(result.assumptions)


def test_a_causal_language_model_without_labels_gets_its_own_loss():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2))
    result = in_process(model, [{"input_ids": torch.ones(5, dtype=torch.long)}] * 6)
    assert any("labels=batch['input_ids']); loss: the model's own" in text for text in result.assumptions)


class Stream(IterableDataset):
    def __init__(self, count=None):
        self.count = count

    def __iter__(self):
        return itertools.islice(itertools.repeat((X, Y)), self.count)


def hand_made_batches(size):
    features, labels = labelled(40).tensors
    return list(zip(features.split(size), labels.split(size), strict=True))


class Data(lightning.LightningDataModule):
    def setup(self, stage):
        self.dataset = labelled(40)

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=3)


SOURCES = {
    "dataset": labelled(40),
    "loader": DataLoader(labelled(40), batch_size=3, drop_last=True),
    "sampler": DataLoader(labelled(90), sampler=SubsetRandomSampler(range(40))),
    "stream": Stream(40),
    "function": lambda size: DataLoader(labelled(40), size),
    "list of batches": hand_made_batches,
    "generator": lambda size: iter(hand_made_batches(size)),
    "function with a cap": lambda size: DataLoader(labelled(900), min(size, 40)),
    "datamodule": Data(),
}


@pytest.mark.parametrize("mode", ["auto", "binsearch"])
@pytest.mark.parametrize("data", SOURCES.values(), ids=SOURCES)
def test_only_sizes_that_the_data_fills_count_as_fits(data, mode):
    seen = []
    result = in_process(
        data=data, mode=mode, step=lambda model, batch: seen.append(len(batch[0])) or loss(model, batch)
    )
    assert (result.batch_size, result.limited_by) == (40, "dataset")
    assert seen == [trial.batch_size for trial in result.trials for _ in range(trial.steps)]


def test_an_endless_stream_is_scanned_for_a_bounded_time_and_says_so():
    class Captioned(IterableDataset):
        def __iter__(self):
            return itertools.cycle([(X, Y, "a cat"), (X, Y, "a small dog")])

    result = in_process(
        data=Captioned(), max_size=16, scan_seconds=0.3, step=lambda model, batch: loss(model, batch[:2])
    )
    assert result.batch_size == 16
    assert any("partial" in warning for warning in result.warnings)


def test_an_endless_stream_of_one_shape_leaves_nothing_unseen():
    result = in_process(data=Stream(), max_size=16, scan_seconds=0.1)
    assert result.batch_size == 16
    assert not any("partial" in warning for warning in result.warnings)


@pytest.mark.parametrize("data", [lambda size: DataLoader(labelled(), 32), lambda size: hand_made_batches(8)])
def test_a_function_that_ignores_the_size_is_refused(data):
    with pytest.raises(ValueError, match="does not follow the batch size"):
        in_process(data=data)


@pytest.mark.parametrize("data", [Stream(0), lambda size: []])
def test_data_that_turns_out_empty_is_refused(data):
    with pytest.raises(ValueError, match="data is empty"):
        in_process(data=data)


class Tagging(DataLoader):
    def __init__(self, dataset, tag):
        super().__init__(dataset, batch_size=2, collate_fn=lambda samples: nn.utils.rnn.pad_sequence(samples, True))
        self.tag = tag

    def __iter__(self):
        return ((self.tag, batch) for batch in super().__iter__())


def test_a_subclass_makes_every_batch_and_the_users_loader_keeps_its_size():
    loader, seen = Tagging([torch.ones(2, 4)] * 30 + [torch.ones(9, 4)], "mine"), set()
    in_process(
        data=loader,
        max_size=8,
        step=lambda model, batch: seen.add((batch[0], *batch[1].shape[:2])) or model(batch[1]).sum(),
    )
    assert {("mine", 8, 2), ("mine", 8, 9)} <= seen
    assert (loader.batch_size, loader.batch_sampler.batch_size) == (2, 2)


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.calls = classifier(), []

    def training_step(self, batch):
        self.log("loss", value := loss(self.net, batch))
        self.calls.append(("train", len(batch[0]), type(self.optimizers(False)).__name__))
        return value

    def validation_step(self, batch):
        self.calls.append(("val", len(batch[0]), torch.is_grad_enabled()))

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters())


def test_a_loader_that_keeps_one_iterator_through_all_epochs_gets_its_worst_batch():
    rows = [torch.ones(9 if index == 321 else 2, 4) for index in range(500)]
    shapes = set()

    def step(model, batch):
        shapes.add(tuple(batch.shape[:2]))
        return model(batch).sum()

    def data(size):
        return WithOneIterator(rows, size, collate_fn=lambda samples: nn.utils.rnn.pad_sequence(samples, True))

    assert in_process(nn.Linear(4, 4), data, step=step, max_size=8).batch_size == 8
    assert (8, 9) in shapes


def test_a_lightning_module_runs_its_own_steps_and_optimizer(in_tmp_path):
    model = Lit()
    in_process(model, labelled(), val_data=labelled(), target_batch_size=16)
    assert model.calls == [("train", 16, "RMSprop")] * 3 + [("val", 16, False)] * 2
    assert not list(in_tmp_path.iterdir())
    model.calls.clear()
    in_process(model, labelled(), task="eval", target_batch_size=16)
    assert model.calls == [("val", 16, False)] * 3


def test_a_lightning_module_sees_its_datamodule():
    model = Lit()
    model.on_train_start = lambda: model.calls.append(len(model.trainer.datamodule.dataset))
    in_process(model, Data(), target_batch_size=16)
    assert model.calls[:2] == [40, ("train", 16, "RMSprop")]


def test_a_step_that_cannot_be_inferred_says_how_to_pass_one():
    with pytest.raises(WorkloadError, match="pass step="):
        in_process(TwoInputs(), [X] * 8)


@pytest.mark.parametrize(
    "other",
    [
        {"x": torch.ones(3, 2), "y": 1},
        {"y": torch.ones(2, 3), "x": 1},
        {"x": torch.ones(2, 3), "y": [1, 2]},
        {"x": torch.ones(2, 3), "y": "a long text"},
        {"x": torch.ones(2, 3).to_sparse(), "y": 1},
    ],
)
def test_the_scan_skips_only_samples_that_are_shaped_like_an_earlier_one(other):
    known = plain_signature({"x": torch.ones(2, 3), "y": 1})
    assert known is not None and known == plain_signature({"x": torch.zeros(2, 3), "y": 7})
    assert plain_signature(other) != known
