"""Code that reads values, which a trace does not have: a bound that names the line, or an error that does."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import batchfit
from tests.estimates.support import MIB, at_eight, line_of, mean, tensor_peak

LARGE = 1024 * MIB


def large():
    return torch.empty(LARGE, dtype=torch.uint8, device="cuda")


def logs(model, batch):
    loss = mean(model, batch)
    print(f"{loss.item():.3f} {loss}", large().shape)  # reads
    return loss


def branches(model, batch):
    if (loss := mean(model, batch)) > 5:  # reads
        large()
    return loss


def branches_the_other_way(model, batch):
    loss = mean(model, batch)
    if not loss.item() > 5:  # reads
        large()
    return loss


def branches_on_data(model, batch):
    if (batch[0] < 0).any():  # reads
        large()
    return mean(model, batch)


def checks(model, batch):
    loss, _ = mean(model, batch), large()
    assert torch.isfinite(loss)  # reads
    return loss


def masks(model, batch):
    output = model(batch[0])
    chosen = output[output > 0]  # reads
    chosen.new_empty(len(chosen), LARGE // output.nbytes)
    return chosen.mean()


def counts(model, batch):
    output = model(batch[0])
    count = (output > 0).sum().item()  # reads
    output.new_empty(count, LARGE // output.nbytes)
    return output.mean()


def generates(model, batch):
    loss, length, kept = mean(model, batch), 0, []
    while not (loss > 0) | torch.full((), length == 4, device="cuda"):  # reads
        length += 1
        kept.append(torch.empty(LARGE // 4, dtype=torch.uint8, device="cuda"))
    return loss


@pytest.mark.parametrize(
    "step", [logs, branches, branches_the_other_way, branches_on_data, checks, masks, counts, generates]
)
def test_the_most_that_it_can_need_is_sized_and_the_line_is_named(step):
    result = at_eight(step)
    assert LARGE < tensor_peak(result) < 1.2 * LARGE
    assert any(warning.startswith(line_of(step, "# reads")) for warning in result.warnings)


def sizes_by_a_number(model, batch):
    loss = mean(model, batch)
    length = loss.long().item()  # reads
    return loss + loss.new_ones(length).sum()


def repeats_by_a_number(model, batch):
    loss = mean(model, batch)
    for _ in range(int(loss)):  # reads
        loss = loss + mean(model, batch)
    return loss


def loops_until_it_converges(model, batch):
    loss = mean(model, batch)
    while loss > 1:  # reads
        loss = loss / 2
    return loss


def hides_the_error(model, batch):
    output = model(batch[0])
    try:
        return output.repeat_interleave(output[:, 0, 0].long(), 0).mean()  # reads
    except Exception:
        return output.mean()


def looks_up_sparsely(model, batch):
    return nn.functional.embedding(batch[0].long(), model[0].weight, sparse=True).mean()  # reads


@pytest.mark.parametrize(
    "step", [sizes_by_a_number, repeats_by_a_number, loops_until_it_converges, hides_the_error, looks_up_sparsely]
)
def test_where_there_is_no_bound_the_error_names_the_line(step):
    with pytest.raises(batchfit.WorkloadError, match="no bound on its memory") as caught:
        at_eight(step)
    assert line_of(step, "# reads") in str(caught.value)


def test_packed_sequences_get_their_lengths_from_the_data():
    def step(model, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch[0], batch[1].cpu(), batch_first=True)
        return model(packed)[0].data.mean()

    def peak(length):
        data = TensorDataset(torch.ones(8, 256, 4), torch.full((8,), length))
        return tensor_peak(at_eight(step, partial(nn.LSTM, 4, 1024), data))

    assert peak(256) - peak(128) > 8 * 128 * 1024 * 4 * 5  # the gates and the output
