"""A plan that accumulates warns if the loss couples the samples of a batch, and only then."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import batchfit
from batchfit.core.coupling import couples_samples
from batchfit.lightning import Tuner
from batchfit.trial.loss_graph import note_meetings
from tests.lightning.modules import Module, trainer
from tests.support.program_template import forking_programs
from tests.support.small import in_process, labelled, loss

WIDTH = 8  # also the length of sequences and the number of classes, and one of the batch sizes


def layer(frozen=False):
    return nn.Linear(WIDTH, WIDTH).requires_grad_(not frozen)


def embedded(size, *axes):
    return layer()(torch.randn(size, *axes, WIDTH))


def matching(scores):
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device) % scores.shape[1])


def in_batch_negatives(size):
    return matching(20 * F.normalize(embedded(size)) @ F.normalize(embedded(size)).T)


def cached(size):
    anchors, positives = (embedded(size).detach().requires_grad_() for _ in range(2))
    return matching(anchors[:2] @ positives.T)


def nt_xent(size):
    views = embedded(2 * size)
    return (views @ views.T)[~torch.eye(2 * size, dtype=torch.bool)].view(2 * size, -1).logsumexp(1).mean()


def barlow_twins(size):
    return (embedded(size).T @ embedded(size) - torch.eye(WIDTH)).square().sum()


def pairwise_ranking(size):
    scores = embedded(size).sum(1)
    return F.softplus(scores[:, None] - scores[None]).mean()


def compiled(size):
    score = torch.compile(lambda left, right: matching(left @ right.T), backend="aot_eager")
    return score(embedded(size), embedded(size))


COUPLED = {
    "in-batch negatives": in_batch_negatives,
    "hard negatives": lambda size: matching(embedded(size) @ torch.cat([embedded(size), embedded(size)]).T),
    "a frozen tower": lambda size: matching(embedded(size) @ torch.randn(size, WIDTH).T),
    "einsum": lambda size: matching(torch.einsum("id,jd->ij", embedded(size), embedded(size))),
    "broadcasting": lambda size: matching(F.cosine_similarity(embedded(size)[:, None], embedded(size)[None], dim=2)),
    "hardest triplets": lambda size: torch.cdist(embedded(size), embedded(size)).amax(1).mean(),
    "late interaction": lambda size: matching(
        torch.einsum("aqd,bkd->abqk", embedded(size, 11), embedded(size, 13)).amax(3).sum(2)
    ),
    "a second term": lambda size: matching(embedded(size)) + 0.1 * in_batch_negatives(size),
    "rolled negatives": lambda size: (embedded(size) * embedded(size).roll(1, 0)).sum(),
    "a listwise loss": lambda size: embedded(size).sum(1).log_softmax(-1)[0],
    "NT-Xent": nt_xent,
    "Barlow Twins": barlow_twins,
    "pairwise ranking": pairwise_ranking,
    "cached": cached,
    "compiled": compiled,
}


def attention(size):
    tokens = embedded(size, WIDTH)
    return matching(((tokens @ tokens.mT).softmax(-1) @ tokens).flatten(0, 1))


def tied_language_model(size):
    table, block = nn.Embedding(WIDTH, WIDTH), nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)
    return matching((block(table(torch.zeros(size, WIDTH, dtype=torch.long))) @ table.weight.T).flatten(0, 1))


def widening(size):
    layers = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 8), nn.Linear(8, 16), nn.Linear(16, 32), nn.Linear(32, 2))
    return matching(layers(embedded(size)))


def cosine_classifier(size):
    return matching(F.normalize(embedded(size)) @ F.normalize(layer().weight).T)


SEPARATE = {
    "a classifier": lambda size: matching(embedded(size)),
    "a frozen head": lambda size: matching(layer(frozen=True)(embedded(size))),
    "BatchNorm": lambda size: matching(nn.BatchNorm1d(WIDTH)(embedded(size, WIDTH)).mean(1)),
    "pairs": lambda size: F.cosine_similarity(embedded(size), embedded(size)).mean(),
    "triplets": lambda size: F.triplet_margin_loss(embedded(size), embedded(size), embedded(size)),
    "a queue of negatives": lambda size: matching(embedded(size) @ torch.randn(WIDTH, 16)),
    "attention": attention,
    "a tied language model": tied_language_model,
    "widths that double": widening,
    "a cosine classifier": cosine_classifier,
}


def is_coupled(compute, sizes):
    by_size = {size: {} for size in sizes}
    for size, meetings in by_size.items():
        note_meetings(meetings, 0, compute(size))
        assert meetings
    return couples_samples(by_size)


@pytest.mark.parametrize("name", COUPLED)
def test_it_is_seen_in(name):
    assert is_coupled(COUPLED[name], (2, 8))
    assert is_coupled(COUPLED[name], (2, 5, 32))


@pytest.mark.parametrize("name", SEPARATE)
def test_it_is_not_seen_in(name):
    for sizes in [(1,), (2,), (8,), (1, 2), (2, 4), (2, 8), (4, 8), (2, 4, 8, 16)]:
        assert not is_coupled(SEPARATE[name], sizes), sizes


@pytest.mark.parametrize("size", [1, 2, 8])
def test_one_size_is_enough_for_a_product_of_activations(size):
    assert is_coupled(in_batch_negatives, [size])


def test_classes_that_are_computed_are_no_samples():
    assert not is_coupled(lambda size: matching(embedded(size) @ embedded(WIDTH).T), (2, 8))


def test_lengths_that_happen_to_follow_the_size_in_one_batch_are_no_samples():
    by_size = {2: {}, 4: {}}
    for size, meetings in by_size.items():
        for length in (3 * size, 23, 3 * size):
            note_meetings(meetings, 0, embedded(size, length).sum())
    assert not couples_samples(by_size)


def test_reading_the_graph_recomputes_nothing():
    calls, meetings = [], {}
    total = checkpoint(lambda x: calls.append(1) or matching(x @ x.T), embedded(4), use_reentrant=False)
    note_meetings(meetings, 0, total)
    assert (len(calls), couples_samples({4: meetings})) == (1, True)


def contrastive(model, batch):
    return matching(model(batch[0]) @ model(batch[0].flip(1)).T)


def warned(result):
    return [text for text in result.warnings if "in-batch negatives" in text and "cached loss" in text]


@pytest.mark.parametrize(("step", "most", "count"), [(contrastive, 8, 1), (contrastive, 32, 0), (loss, 8, 0)])
def test_find_batch_size_warns_only_of_a_split_coupled_loss(step, most, count):
    found = warned(in_process(step=step, target_batch_size=32, max_size=most))
    assert len(found) == count
    assert all("8 samples at a time, not 32" in text for text in found)


class Contrastive(Module):
    def training_step(self, batch):
        return contrastive(self.net, batch)


@pytest.mark.filterwarnings("ignore")
def test_the_tuner_warns(in_tmp_path):
    tuner = Tuner(trainer())
    tuner.scale_batch_size(Contrastive(), max_val=8, target_batch_size=32)
    assert warned(tuner.result)


PROGRAM = """
import sys, torch
size, accumulation = map(int, sys.argv[1:])
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for index, x in enumerate(torch.utils.data.DataLoader(torch.randn(100, 4), size), 1):
    (torch.nn.functional.cross_entropy(model(x) @ model(-x).T, torch.arange(len(x))) / accumulation).backward()
    if index % accumulation == 0:
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_whole_program_warns(in_tmp_path):
    (in_tmp_path / "train.py").write_text(PROGRAM)
    command = [sys.executable, "train.py", "{batch_size}", "{accumulation_steps}"]
    with forking_programs():
        assert warned(batchfit.size_program(command, target_batch_size=16, max_size=8, progress=False))


def on_the_gpu():
    options = {"target_batch_size": 32, "max_size": 8, "isolation": "none", "progress": False}
    return [warned(batchfit.find_batch_size(nn.Linear(4, 8), labelled(), s, **options)) for s in (contrastive, loss)]


def test_it_needs_no_values(gpu):
    assert list(map(len, gpu.run(1024, on_the_gpu))) == [1, 0]
