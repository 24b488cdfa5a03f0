"""What every trial runs."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from batchfit import Result, WorkloadError
from batchfit.devices.backends import BACKENDS
from tests.support.small import classifier, in_process, labelled, loss

pytestmark = pytest.mark.usefixtures("short_trials_only")


def shapes_seen(loader, size, **options):
    """The first field's shapes in each training step, and in validation."""
    seen = {True: [], False: []}

    def step(model, batch):
        seen[model.training].append([tuple(field.shape) for field in batch])
        return model(batch[0][..., None]).sum()

    result = in_process(nn.Linear(1, 1), loader, step=step, target_batch_size=size, **options)
    return seen[True], seen[False], result


def pad(samples):
    return [pad_sequence(field, batch_first=True) for field in zip(*samples, strict=True)]


def pack(samples):
    return [torch.cat([sample[0] for sample in samples])]


def sequences(*lengths):
    return [tuple(torch.ones(length) for length in row) for row in zip(*lengths, strict=True)]


def test_the_longest_of_each_field_runs_between_ordinary_batches():
    source, target = [5] * 3000, [4] * 3000
    source[2900], target[1500] = 50, 40
    train, _, result = shapes_seen(DataLoader(sequences(source, target), shuffle=True, collate_fn=pad), 8)
    assert train[:3] == [[(8, 5), (8, 4)], [(8, 50), (8, 40)], [(8, 5), (8, 4)]]
    in_order, _, _ = shapes_seen(DataLoader(sequences(source, target), collate_fn=pad), 8)
    assert in_order[:4] == [[(8, 5), (8, 4)], [(8, 5), (8, 40)], [(8, 50), (8, 4)], [(8, 5), (8, 4)]]
    assert any("sample 2900" in text for text in result.assumptions)


class Holder(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.register_buffer("values", values)

    def __iter__(self):
        yield self.values

    def __getitem__(self, _):
        return self.values


def test_samples_and_batches_that_are_modules_are_looked_into():
    data = [Holder(torch.ones(length)) for length in [5] * 200 + [60, 5]]
    assert [(4, 60)] in shapes_seen(DataLoader(data, collate_fn=lambda samples: Holder(pad(samples)[0])), 4)[0]


def test_validation_gets_its_own_worst_batch():
    ordinary, long = sequences([5] * 50), sequences([5] * 50 + [70])
    _, validation, _ = shapes_seen(DataLoader(ordinary, collate_fn=pad), 4, val_data=DataLoader(long, collate_fn=pad))
    assert validation == [[(4, 5)], [(4, 70)], [(4, 5)]]


def test_lengths_that_only_the_collate_function_knows_are_found():
    loader = DataLoader([3] * 500 + [90] + [3] * 9, collate_fn=lambda lengths: [torch.ones(len(lengths), max(lengths))])
    assert [(4, 90)] in shapes_seen(loader, 4)[0]


def test_a_loader_that_hides_its_samples_has_its_batches_scanned():
    data = sequences([5] * 200 + [60] + [5] * 20)
    train, _, _ = shapes_seen(lambda size: [pad(data[at : at + size]) for at in range(0, len(data), size)], 4)
    assert [(4, 60)] in train


def test_a_custom_batch_sampler_gets_its_own_heaviest_batch():
    data = sequences([5] * 200 + [60] + [5] * 20)

    def loader(size):
        groups = [list(range(at, min(at + size, len(data)))) for at in range(0, len(data), size)]
        return DataLoader(data, batch_sampler=groups, collate_fn=pad)

    assert [(4, 60)] in shapes_seen(loader, 4)[0]


def test_packed_in_order_the_worst_batch_is_the_heaviest_run_of_samples():
    train, _, _ = shapes_seen(DataLoader(sequences([10] * 400 + [100] * 8 + [10] * 400), collate_fn=pack), 16)
    heaviest = 8 * 100 + 8 * 10
    assert heaviest <= max(shape[0][0] for shape in train) <= heaviest + 100


def test_packed_and_shuffled_the_worst_batch_beats_a_long_run_but_is_not_the_impossible_one():
    generator = random.Random(0)
    lengths = [generator.randint(10, 100) for _ in range(3000)]
    train, _, _ = shapes_seen(DataLoader(sequences(lengths), shuffle=True, collate_fn=pack), 256)
    in_a_long_run = max(sum(generator.sample(lengths, 256)) for _ in range(5000))
    assert in_a_long_run <= max(shape[0][0] for shape in train) <= 1.15 * in_a_long_run


class RandomCrops(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return (torch.ones(200 if random.random() < 0.002 else random.randint(5, 20)),)


def test_rare_random_augmentation_is_caught():
    assert [(4, 200)] in shapes_seen(DataLoader(RandomCrops(), collate_fn=pad), 4)[0]


def test_a_collate_function_that_picks_a_random_scale_is_caught():
    random.seed(0)
    loader = DataLoader(
        range(40), collate_fn=lambda samples: [torch.ones(len(samples), random.choice(range(10, 70, 10)))]
    )
    assert [(4, 60)] in shapes_seen(loader, 4)[0]


@pytest.mark.parametrize("scale", [1.0, float("inf")])
def test_two_steps_run_beside_the_optimizers_state_even_when_the_scaler_would_skip(scale):
    optimizers, had_state = [], []

    def step(model, batch):
        had_state.append(bool(optimizers[-1].state))
        return loss(model, batch) * scale

    def optimizer(parameters):
        optimizers.append(torch.optim.Adam(parameters))
        return optimizers[-1]

    in_process(step=step, optimizer=optimizer, precision="16-mixed", steps=1, target_batch_size=4)
    assert had_state[:3] == [False, True, True]


def test_validation_runs_the_exact_plan_and_warns_of_batch_norm():
    seen = []
    model = nn.Sequential(nn.BatchNorm1d(4), classifier())
    result = in_process(model, step=lambda m, b: seen.append(len(b[0])) or loss(m, b), target_batch_size=40, max_size=9)
    assert (result.plan.micro_batch_size, result.plan.accumulation_steps) == (8, 5)
    assert seen.count(8) == 5 * result.trials[-1].steps
    assert any("BatchNorm sees the micro-batch of 8" in warning for warning in result.warnings)


def test_a_near_plan_says_so():
    result = in_process(target_batch_size=1009, data=labelled(100))
    assert result.plan.effective_batch_size == 1000
    assert any("1009" in warning and "1000" in warning for warning in result.warnings)


def test_no_size_is_chosen_whose_last_batch_would_break_batch_norm():
    assert in_process(nn.Sequential(nn.BatchNorm1d(4), classifier()), labelled(33), max_size=16).batch_size == 15


@pytest.mark.parametrize(
    ("precision", "weights", "outputs"), [("bf16-mixed", "float32", "bfloat16"), ("bf16-true", "bfloat16", "bfloat16")]
)
def test_precision_is_applied_and_undone(precision, weights, outputs):
    model, seen = classifier(), set()

    def step(model, batch):
        seen.add((model[0].weight.dtype, model(batch[0]).dtype))
        return loss(model, batch)

    in_process(model, step=step, precision=precision, max_size=4)
    assert seen == {(getattr(torch, weights), getattr(torch, outputs))}
    assert model[0].weight.dtype == torch.float32


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.LBFGS, torch.optim.AdamW])
def test_an_optimizer_instance_is_rebuilt_and_left_alone(kind):
    model = classifier()
    optimizer = kind(model.parameters(), lr=0.5)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = repr(optimizer.state_dict())
    assert f"optimizer: {kind.__name__}" in in_process(model, optimizer=optimizer, max_size=4).assumptions
    assert repr(optimizer.state_dict()) == before


def test_a_result_survives_json_and_prints_a_report():
    result = in_process(target_batch_size=96, max_size=40)
    assert Result.from_json(result.to_json()) == result
    assert result.trials[0].outcome == "fit"
    assert "32 per device x 3 accumulation step(s) = 96 global" in str(result)
    for text, cause in [
        ("[]", "schema"),
        ('{"schema": 2}', "Upgrade"),
        ('{"schema": 1}', "not a whole"),
        ("{", "JSON"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Result.from_json(text)


def clean_up_raises(monkeypatch, message, above=0):
    """Returns a step function. The clean-up after it has run on more than ``above`` samples raises."""
    device, sizes = BACKENDS["cpu"], []
    release = device.release

    def failing(self):
        if sizes and sizes.pop() > above:
            sizes.clear()
            raise RuntimeError(message)
        release(self)

    monkeypatch.setattr(device, "release", failing)
    return lambda model, batch: sizes.append(len(batch[0])) or loss(model, batch)


def test_an_unknown_error_in_the_clean_up_is_raised(monkeypatch):
    with pytest.raises(WorkloadError, match=r"the driver refused.*cleaning up") as caught:
        in_process(step=clean_up_raises(monkeypatch, "the driver refused"), target_batch_size=4)
    assert [(trial.fits, trial.baseline_restored) for trial in caught.value.trials] == [(False, False)]


def test_an_asynchronous_error_that_arrives_in_the_clean_up_bounds_the_search(monkeypatch):
    step = clean_up_raises(monkeypatch, "CUDA error: an illegal memory access was encountered", above=4)
    result = in_process(step=step, mode="power")
    assert (result.batch_size, result.limited_by) == (4, "kernel")


def test_a_clean_up_that_fails_after_lack_of_memory_is_named(monkeypatch):
    step = clean_up_raises(monkeypatch, "the driver refused", above=4)
    result = in_process(step=lambda m, b: step(m, b) + torch.empty(1 << 40 if len(b[0]) > 4 else 0).sum(), mode="power")
    assert (result.batch_size, result.limited_by) == (4, "memory")
    assert any("after size 8 failed too" in warning and "refused" in warning for warning in result.warnings)


def test_a_collate_function_that_needs_several_samples_still_shows_their_lengths():
    def in_pairs(lengths):
        return [torch.ones(len(lengths), max(lengths[0], lengths[1], *lengths))]

    assert [(4, 90)] in shapes_seen(DataLoader([3] * 500 + [90] + [3] * 11, collate_fn=in_pairs), 4)[0]


def test_a_collate_function_that_fails_on_one_sample_is_reported():
    def fragile(samples):
        return [torch.ones(len(samples), 100 // min(samples))]

    with pytest.raises(WorkloadError, match="ZeroDivisionError"):
        shapes_seen(DataLoader([5] * 25 + [0] + [5] * 50, collate_fn=fragile), 4)


def test_batches_of_a_random_size_get_their_fullest():
    def loader(size):
        groups = [list(range(size + (index == 150) * 7 + index % 2)) for index in range(200)]
        return DataLoader(sequences([5] * 200), batch_sampler=groups, collate_fn=pad)

    assert [(11, 5)] in shapes_seen(loader, 4)[0]


class WithoutLength(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(range(200))


def test_a_sampler_with_no_length_is_scanned():
    loader = DataLoader(sequences([5] * 150 + [60] + [5] * 49), sampler=WithoutLength(), collate_fn=pad)
    assert [(4, 60)] in shapes_seen(loader, 4)[0]
