"""The worst batches under a budget of tokens."""

import torch
from torch.utils.data import DataLoader

from batchfit.data.batch_survey import BatchSurvey
from batchfit.data.sampler_batches import heaviest_index_batches
from batchfit.data.scan import scan_samples

# Under a budget of 1,000: the fullest batch has short samples, and the longest sample is left over.
GROUPS = [[10] * 100, [90] * 11, [100]]


def pad(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, True)


def worst_shapes(groups):
    rows = [torch.ones(length) for group in groups for length in group]
    numbers = iter(range(len(rows)))
    loader = DataLoader(rows, batch_sampler=[[next(numbers) for _ in group] for group in groups], collate_fn=pad)
    found = heaviest_index_batches(loader, scan_samples(loader, None), 1000)
    return {tuple(pad([rows[key] for key in keys]).shape) for keys in found}


def test_a_samplers_batch_with_the_most_pairs_is_among_the_worst():
    assert (11, 90) in worst_shapes([[10] * 100, [90] * 11, [91] * 2, [100]])


def test_the_batch_of_the_longest_samples_is_filled_within_the_budget():
    assert worst_shapes(GROUPS) == {(100, 10), (9, 100)}


def test_a_ready_made_batch_with_the_most_pairs_is_among_the_worst():
    survey = BatchSurvey(1000)
    for group in GROUPS:
        survey.add(torch.ones(len(group), group[0]))
    assert {tuple(kept.batch.shape) for kept in survey.worst()} == {(100, 10), (11, 90)}
