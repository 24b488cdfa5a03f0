"""Data that can be read only once is whole after a search."""

import csv
import gzip
import itertools
import multiprocessing
import os
import queue
import threading
from collections import deque

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.support.small import in_workers

COUNT = 300


def sample(number):
    return torch.full((4,), float(number)), 0


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return map(sample, self.numbers())


class Popping(IterableDataset):
    def __init__(self):
        self.rows = deque(range(COUNT))

    def __iter__(self):
        while self.rows:
            yield sample(self.rows.popleft())


class NextRow(Dataset):
    def __init__(self, read):
        self.read, self.unsendable = read, threading.Lock()

    def __len__(self):
        return COUNT

    def __getitem__(self, _):
        return sample(self.read())


def of(iterator):
    return Stream(lambda: iterator)


def lines(opener=open):
    with opener("rows", "wt") as file:
        file.writelines(f"{number:<99}\n" for number in range(COUNT))
    return opener("rows", "rt")


def filled(numbers):
    for number in [*range(COUNT), None]:
        numbers.put(number)
    return Stream(lambda: iter(numbers.get, None))


def produced():
    numbers = queue.Queue(maxsize=4)
    threading.Thread(target=filled, args=(numbers,), daemon=True).start()
    return Stream(lambda: iter(numbers.get, None))


def next_of(iterator):
    return NextRow(lambda: next(iterator))


def next_line(file):
    return NextRow(lambda: int(file.readline() or 0))


FORMS = {
    "generator": lambda: of(number for number in range(COUNT)),
    "generator in a chain": lambda: of(itertools.chain(number for number in range(COUNT))),
    "file in a csv reader": lambda: of(int(row[0]) for row in csv.reader(lines())),
    "gzip file": lambda: of(map(int, lines(gzip.open))),
    "queue": lambda: filled(queue.Queue()),
    "simple queue": lambda: filled(queue.SimpleQueue()),
    "queue that a thread fills": produced,
    "map-style over a generator": lambda: next_of(number % COUNT for number in itertools.count()),
    "map-style over a file": lambda: next_line(lines()),
}


def numbers_in(data):
    return [int(values[0]) for values, _ in itertools.islice(iter(data), COUNT)]


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
def test_it_is_sized_and_left_whole(in_tmp_path, make):
    data = make()
    assert in_workers(data=data, mode="power", max_size=4, scan_seconds=1).batch_size == 4
    assert numbers_in(data) == list(range(COUNT))


def test_a_file_is_left_whole_by_the_loaders_own_workers(in_tmp_path):
    data = FORMS["gzip file"]()
    assert in_workers(data=DataLoader(data, num_workers=1), target_batch_size=4).batch_size == 4
    assert numbers_in(data) == list(range(COUNT))


def test_a_stream_that_keeps_its_own_position():
    data = Popping()
    in_workers(data=data, isolation="none", target_batch_size=4)
    assert numbers_in(data) == list(range(COUNT))


def test_an_endless_generator_behind_a_function():
    numbers = (number for number in itertools.count())

    def batches(size):
        while True:
            yield torch.stack([sample(next(numbers))[0] for _ in range(size)])

    assert in_workers(data=batches, max_size=8, scan_seconds=0.4).batch_size == 8
    assert next(numbers) == 0


def piped():
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.writelines(f"{number}\n" for number in range(COUNT))
    return of(map(int, open(reading)))


@pytest.mark.parametrize("kind", ["pipe", "queue", "manager's queue"])
def test_what_no_copy_can_protect_is_refused_unread(kind):
    with multiprocessing.Manager() as manager:
        data = piped() if kind == "pipe" else filled((multiprocessing if kind == "queue" else manager).Queue())
        with pytest.raises(ValueError, match="Pass a function that builds the data"):
            in_workers(data=data, target_batch_size=4)
        assert numbers_in(data) == list(range(COUNT))


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_a_function_that_builds_it_is_sized(isolation):
    assert in_workers(data=lambda size: DataLoader(piped(), size), isolation=isolation, max_size=4).batch_size == 4
