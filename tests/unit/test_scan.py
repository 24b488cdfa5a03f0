"""The scan of the data. Its clock is replaced by one that ticks when it is read, so no test depends on speed."""

import itertools
import math
import multiprocessing
import os
import pickle
import random
import socket
import sqlite3
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, WeightedRandomSampler, default_collate

from batchfit.core import scan_progress
from batchfit.core.settings import Settings
from batchfit.data import collating, extra_workers, loaders, randomness, reader, scan_clock
from batchfit.data.profile import profile_data, shapes_of
from batchfit.data.scan import scan_batches, scan_samples
from batchfit.data.source import BatchSource
from batchfit.data.stacking import stacks_one_shape
from batchfit.data.totals import total_exceeded_with

ZEROS = torch.zeros(100_000)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time passes only as samples are read."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in (scan_clock, reader, collating):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(randomness, "_DRAWS", 2000)
    monkeypatch.setattr(randomness, "_HEAVY_DRAWS", 2000)
    monkeypatch.setattr(extra_workers, "worker_count", lambda loader: loader.num_workers)
    random.seed(0)
    return clock


class Lengths(Dataset):
    def __init__(self, count, length_at, clock=None, seconds=0.0):
        self.count = count
        self.length_at = length_at
        self.clock = clock
        self.seconds = seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.clock:
            self.clock.now += self.seconds
        return ZEROS[: int(self.length_at(index))]


class Endless(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, itertools.count())


def pad(rows):
    return pad_sequence(rows, batch_first=True)


def worst_shapes(loader, scan):
    return [tuple(make().shape) for make in BatchSource(loader, scan, loader.batch_size).worst]


def test_slow_data_is_read_to_its_end_with_progress(clock):
    loader = DataLoader(Lengths(1000, lambda index: 90 if index == 700 else 9, clock, 0.2), 4, True, collate_fn=pad)
    said = []
    with scan_progress.reported_to(said.append):
        scan = scan_samples(loader, None, name="clips")
    assert (scan.complete, scan.samples_read, scan.stretch) == (True, 1000, 1)
    assert worst_shapes(loader, scan) == [(4, 90)]
    assert said[-1].startswith("scanning clips: ")
    assert "of 1,000 samples" in said[-1]


@pytest.mark.parametrize(
    "seconds, epochs, read", [(None, None, 301), (None, 10, 501), (None, 30, 1000), (100, 30, 101)]
)
def test_the_limit_is_five_minutes_or_a_twentieth_of_the_run_unless_it_is_given(clock, seconds, epochs, read):
    loader = DataLoader(Lengths(1000, lambda index: 1 + index % 7, clock, 1.0), 4, collate_fn=pad)
    assert scan_samples(loader, seconds, epochs=epochs).samples_read == pytest.approx(read, abs=3)


def test_a_partial_scan_keeps_room_for_the_tail_and_says_how_to_finish(clock):
    lengths = [100 * random.lognormvariate(0, 0.4) for _ in range(20_000)]
    data = Lengths(len(lengths), lengths.__getitem__, clock, 0.01)
    profile = profile_data({"data": lambda size: [DataLoader(data, size, collate_fn=pad)]}, Settings(scan_seconds=10))
    (scan,) = profile.scans["data"]
    assert max(scan.weights) < max(lengths) < profile.facts.stretch * max(scan.weights) < 2.5 * max(lengths)
    (sentence,) = profile.facts.unseen
    assert f"{scan.samples_read:,} of 20,000 samples" in sentence
    assert 200 < int(sentence.rpartition("scan_seconds=")[2].rstrip(".")) < 400


def test_an_endless_stream_keeps_room_for_its_tail_too(clock):
    data = Endless(Lengths(10**7, lambda _: 100 * random.lognormvariate(0, 0.4), clock, 0.01))
    scan = scan_samples(DataLoader(data, 4, collate_fn=pad), 10)
    assert not scan.complete and scan.stretch > 1


@pytest.mark.parametrize("collate_fn", [default_collate, torch.stack])
@pytest.mark.parametrize("wrap, length", [(lambda data: data, 10**7), (Endless, None)])
def test_samples_that_are_stacked_are_not_all_read(clock, wrap, length, collate_fn):
    scan = scan_samples(DataLoader(wrap(Lengths(10**7, lambda _: 9, clock, 0.02)), 4, collate_fn=collate_fn), None)
    assert (scan.complete, scan.length, scan.stretch, len(scan.weights)) == (True, length, 1, 0)
    assert clock.now < 15


def stack_pairs(rows):
    return torch.stack([row["x"] for row in rows]), torch.tensor([row["y"] for row in rows])


def pad_with_labels(rows):
    assert all(len(row["x"]) == len(row["y"]) for row in rows)
    return pad([row["x"] for row in rows]), pad([row["y"] for row in rows])


IMAGE = torch.zeros(3, 32, 32)
STACKING = {
    "image and label": ((IMAGE, 3), default_collate, True),
    "image and path": ((IMAGE, "train/cat_1.jpg"), default_collate, True),
    "image and caption": ((IMAGE, "a cat on a mat"), default_collate, False),
    "a molecule's text": (("CC(=O)O", torch.zeros(1)), default_collate, False),
    "stacked fields": ({"x": IMAGE, "y": [1, 2]}, stack_pairs, True),
    "a field that is dropped": ({"x": IMAGE, "y": 1, "caption": "a cat"}, stack_pairs, True),
    "padded": (torch.zeros(5, 8), pad, False),
    "packed": (torch.zeros(5, 8), torch.cat, False),
    "left as a list": ((IMAGE, torch.zeros(2, 4)), list, False),
    "padded fields that must agree": ({"x": torch.zeros(5, 8), "y": torch.zeros(5)}, pad_with_labels, False),
    "stacked and then trimmed": (torch.arange(9), lambda rows: torch.stack(rows)[:, :4], False),
    "read by the collate function": (7, lambda rows: torch.zeros(len(rows), max(rows)), False),
}


@pytest.mark.parametrize("sample, collate_fn, stacks", STACKING.values(), ids=STACKING)
def test_which_loaders_refuse_other_shapes(sample, collate_fn, stacks):
    assert stacks_one_shape(DataLoader([sample], 2, collate_fn=collate_fn), sample) is stacks


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_sampler": [[0, 0]]}])
def test_stacking_shows_nothing_where_samples_are_alone_or_sorted_into_batches(options):
    assert not stacks_one_shape(DataLoader([IMAGE], **options), IMAGE)


class Records(Lengths):
    """Seeks in one open file."""

    def __init__(self, file, clock, fails_in_forks):
        super().__init__(400, self.read, clock, 0.5)
        self.file = file
        self.only_pid = os.getpid() if fails_in_forks else None

    def read(self, index):
        assert self.only_pid in (None, os.getpid())
        self.file.seek(index)
        return self.file.read(1)[0]


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs Linux")
@pytest.mark.parametrize("fails_in_forks", [False, True])
def test_more_workers_read_each_sample_once_or_else_the_loaders_own_do(clock, monkeypatch, tmp_path, fails_in_forks):
    monkeypatch.setattr(extra_workers, "worker_count", lambda _: 2)
    children = set(multiprocessing.active_children())
    lengths = [1 + index % 199 for index in range(400)]
    (tmp_path / "records").write_bytes(bytes(lengths))
    with open(tmp_path / "records", "rb", buffering=0) as file:
        scan = scan_samples(DataLoader(Records(file, clock, fails_in_forks), 4, collate_fn=pad), None)
    assert list(scan.weights) == lengths
    assert (clock.now > 200) is fails_in_forks
    assert set(multiprocessing.active_children()) <= children


def test_data_with_a_connection_or_a_position_is_not_shared_among_forks():
    def can_share(held):
        return extra_workers.can_be_shared(DataLoader(Lengths(4, lambda _: held)))

    connection = sqlite3.connect(":memory:")
    with socket.socket() as unconnected, open(__file__) as file:
        held = [[1], file, connection, unconnected, itertools.count()]
        assert list(map(can_share, held)) == [True, True, False, False, False]
    connection.close()


def test_a_random_augmentation_is_taken_at_its_extreme_over_the_run():
    loader = DataLoader(Lengths(100, lambda _: 1000 * random.lognormvariate(0, 0.3)), 4, collate_fn=pad)
    scan = scan_samples(loader, None, epochs=1000)
    ((_, served),) = worst_shapes(loader, scan)
    extreme = 1000 * math.exp(0.3 * 5.2)  # one draw in ten million is larger
    assert scan.complete
    assert served < extreme < served * scan.stretch < 1.3 * extreme


def test_a_bounded_augmentation_of_data_with_a_long_tail_needs_no_room():
    lengths = [1000 * random.lognormvariate(0, 0.6) for _ in range(3000)]
    data = Lengths(3000, lambda index: lengths[index] * random.choice((0.9, 1, 1.1)))
    loader = DataLoader(data, 4, collate_fn=pad)
    scan = scan_samples(loader, None)
    assert (scan.stretch, scan.order) == (1, "random")
    assert worst_shapes(loader, scan) == [(4, int(1.1 * max(lengths)))]


def test_a_packed_batch_gets_the_extreme_samples_weight_once():
    loader = DataLoader(Lengths(100, lambda _: 100 * random.lognormvariate(0, 0.3)), 64, collate_fn=torch.cat)
    scan = scan_samples(loader, None)
    assert scan.stretch == 1
    assert 0 < scan.excess_weight < 400


def test_a_stream_that_is_only_shuffled_needs_no_room():
    lengths = [int(100 * random.lognormvariate(0, 1)) + 1 for _ in range(2000)]

    class Shuffled(IterableDataset):
        def __iter__(self):
            return (ZEROS[:length] for length in random.sample(lengths, len(lengths)))

    assert scan_samples(DataLoader(Shuffled(), 4, collate_fn=pad), None).stretch == 1


def test_a_trial_gets_the_rarest_size_of_a_random_collate_function():
    def resize(rows):
        return torch.zeros(len(rows), random.choices([8, 16, 24, 99], [100, 100, 100, 1])[0])

    loader = DataLoader(Lengths(8, lambda _: 9), 4, collate_fn=resize)
    scan = scan_samples(loader, None)
    assert scan.stretch == 1
    assert [worst_shapes(loader, scan) for _ in range(3)] == [[(4, 99)]] * 3


def test_a_random_collate_function_without_a_bound_is_extrapolated():
    def resize(rows):
        return ZEROS[: int(1000 * random.lognormvariate(0, 0.3))].expand(len(rows), -1)

    loader = DataLoader(Lengths(200, lambda _: 9), 4, collate_fn=resize)
    scan = scan_samples(loader, None, epochs=1000)
    ((_, served),) = worst_shapes(loader, scan)
    extreme = 1000 * math.exp(0.3 * 5.2)
    assert served < extreme < served * scan.stretch < 1.3 * extreme


def heavy_count(size, share, chance):
    """The most heavy samples in a batch, but for that chance."""
    exactly = [math.comb(size, count) * share**count * (1 - share) ** (size - count) for count in range(size + 1)]
    return next(count for count in range(size + 1) if sum(exactly[count + 1 :]) <= chance)


@pytest.mark.parametrize("size, share", [(1, 0.1), (40, 0.15), (500, 0.001), (1000, 0.3)])
def test_the_total_of_independent_draws_is_the_exact_quantile(size, share):
    exact = 10 * size + 990 * heavy_count(size, share, 1e-6)
    assert total_exceeded_with({10: 1 - share, 1000: share}, size, 1e-6) == pytest.approx(exact, rel=0.005)


class Oversampling:
    def __len__(self):
        return 100

    def __iter__(self):
        return iter([*range(1, 81), *[0] * 20])


ONE_HEAVY = Lengths(100, lambda index: 10 if index else 1000)
SAMPLERS = {
    "weighted": (WeightedRandomSampler([99] + [4] * 99, 100), heavy_count(40, 0.2, 0.01 / 250)),
    "with replacement": (RandomSampler(ONE_HEAVY, replacement=True), heavy_count(40, 0.01, 0.01 / 250)),
    "of the user's": (Oversampling(), max(20, heavy_count(40, 0.2, 0.01 / 250))),
    "weighted without replacement": (WeightedRandomSampler([99] + [4] * 99, 100, False), 1),
    "of a bare dataset": (loaders.loader_at(ONE_HEAVY, 40, "data").sampler, 1),
}


@pytest.mark.parametrize("sampler, count", SAMPLERS.values(), ids=SAMPLERS)
def test_a_packed_batch_has_a_heavy_sample_as_often_as_the_sampler_will_draw_it(sampler, count):
    loader = DataLoader(ONE_HEAVY, 40, sampler=sampler, collate_fn=torch.cat)
    ((total,),) = worst_shapes(loader, scan_samples(loader, None, epochs=100))
    assert total == 400 + 990 * count


@pytest.mark.parametrize(("name", "is_shuffled"), [("weighted", True), ("of the user's", False)])
def test_replays_take_independent_draws_for_a_shuffle(name, is_shuffled):
    loader = DataLoader(ONE_HEAVY, 40, sampler=SAMPLERS[name][0], collate_fn=torch.cat)
    assert shapes_of([scan_samples(loader, None)], None).shuffled == is_shuffled


def test_a_packed_batch_is_filled_to_just_over_its_total():
    scan = scan_samples(DataLoader(Lengths(4, [10, 100, 200, 1000].__getitem__), 4, collate_fn=torch.cat), None)
    (batch,) = scan.heaviest.worst_batches(10, 4500)
    assert sorted(saved.weight for saved in batch) == [10] + [100] * 5 + [1000] * 4


def hidden(clock, length_at, count=None):
    class Batches:
        def __iter__(self):
            for index in itertools.islice(itertools.count(), count):
                clock.now += 0.1
                yield ZEROS[: int(length_at(index))].expand(4, -1)

    return Batches()


def test_endless_batches_of_one_shape_are_complete_and_cost_trials_nothing(clock):
    scan = scan_batches(hidden(clock, lambda _: 9), None)
    assert (scan.complete, scan.seconds, scan.stretch) == (True, 0, 1)
    assert clock.now < 15


def test_endless_batches_that_vary_are_read_at_length_only_once(clock):
    scan = scan_batches(hidden(clock, lambda index: 60 if index == 2000 else 18 + index % 3), None)
    assert (scan.complete, scan.seconds, scan.stretch) == (False, 5, 3)


def test_batches_with_an_end_are_read_to_it_in_each_trial(clock):
    loader = hidden(clock, lambda index: 60 if index == 900 else 18 + index % 3, 1000)
    scan = scan_batches(loader, None)
    assert (scan.complete, scan.seconds) == (True, 300)
    assert [tuple(make().shape) for make in BatchSource(loader, scan, 4).worst] == [(4, 60)]


def test_a_scan_without_its_samples_serves_the_same_worst_batch():
    rows = [torch.full((1 + index % 50,), 7, dtype=torch.uint8) for index in range(200)]
    loader = DataLoader(rows, 4, True, collate_fn=pad)
    scan = scan_samples(loader, None)
    stored = pickle.dumps(scan.without_samples())
    assert bytes([7] * 20) in pickle.dumps(scan)
    assert bytes([7] * 20) not in stored
    assert worst_shapes(loader, pickle.loads(stored)) == worst_shapes(loader, scan) == [(4, 50)]


def test_samples_that_cannot_be_read_again_are_not_given_up(clock):
    augmented = Lengths(8, lambda _: random.randint(1, 3))
    stream = Endless(Lengths(1, lambda index: 1 + index % 3, clock, 0.1))
    for data in (augmented, stream):
        assert scan_samples(DataLoader(data, 4, collate_fn=pad), 5).without_samples() is None
