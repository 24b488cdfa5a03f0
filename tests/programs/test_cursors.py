"""Files and generators that a loop reads on through, and that no jump moves. On the CPU, up to size 16."""

import pytest

from tests.programs.test_loops import widths
from tests.programs.test_ready_made_batches import BATCHES

# All that the scout walks through has one shape, and the long sample lies at no step that programs single out.
SAMPLES = """
import csv, json

def pad(lengths):
    return nn.utils.rnn.pad_sequence([torch.ones(int(length), 4) for length in lengths], True)

with open("lengths.txt", "w") as out:
    out.writelines("9\\n" if row == 16 * 1137 else "2\\n" for row in range(20_000))
"""
FETCHES = {
    "readline": ("file = open('lengths.txt')", "pad(file.readline() for _ in range(size))"),
    "a reader that alone has the file": (
        "rows = csv.reader(open('lengths.txt'))",
        "pad(row[0] for row in itertools.islice(rows, size))",
    ),
    "a library's generator": (
        "import heapq; rows = heapq.merge(range(0), (9 if row == 16 * 1137 else 2 for row in range(20_000)))",
        "pad(itertools.islice(rows, size))",
    ),
    "several calls of next": (
        "rows = (9 if row == 16 * 1137 else 2 for row in range(20_000))",
        "pad([next(rows) for _ in range(size)])",
    ),
    "a map over a range": (
        "rows = map(lambda row: 9 if row == 16 * 1137 else 2, range(20_000))",
        "pad(itertools.islice(rows, size))",
    ),
    "a schedule that no jump moves": (
        "lengths = (9 if number == 1137 else 2 for number in range(1250))",
        "pad([next(lengths)] * size)",
    ),
    "__next__": ("items = (batch(number + 2000) for number in range(20_000))", "items.__next__()"),
}


def reading(opening, fetch, steps=1250):
    return f"{BATCHES}{SAMPLES}{opening}\nfor _ in range({steps}):\n    step({fetch})\n"


@pytest.mark.slow(unless=["alone has the file", "several calls", "a schedule"])
@pytest.mark.parametrize("kind", FETCHES)
def test_a_lone_long_sample_is_met_though_all_before_it_have_one_shape(script, kind):
    program = script(reading(*FETCHES[kind]))
    assert program.size().validated and max(widths(program)) == 9


def test_a_list_that_only_an_iterator_holds_gives_its_worst_batch(script):
    opening = "rows = iter([torch.ones(9 if row == 16 * 1137 else 2, 4) for row in range(20_000)])"
    program = script(reading(opening, "nn.utils.rnn.pad_sequence(list(itertools.islice(rows, size)), True)"))
    result = program.size()
    assert result.validated and max(widths(program)) == 9 and result.coverage.steps < 1250


def test_what_there_was_no_time_to_read_is_said(script):
    program = script(reading("items = (batch(0) for _ in range(10**8))", "items.__next__()", 10**8))
    result = program.size(time_budget=5)
    assert not result.validated and "reads on through items" in result.unseen[0]


@pytest.mark.parametrize(
    ("opening", "fetch"),
    [
        ("file = open('lengths.txt'); log = open('log.txt', 'w+')", "batch(0 * log.write('a step'))"),
        ("file = open('lengths.txt', 'rb')", "pad([file.seek(2 * random.randrange(9000)) * 0 + 2] * size)"),
        (
            "def decay():\n    n = 0\n    while True:\n        n += 1\n        yield 1 / n\nrates = decay()",
            "batch(0) * next(rates)",
        ),
    ],
    ids=["unread and written files", "a file that is read at random", "a schedule that counts"],
)
def test_other_files_and_generators_leave_the_loop_to_its_jumps(script, opening, fetch):
    result = script(reading(opening, fetch, 10**8)).size(time_budget=30)
    assert result.validated and result.coverage.steps < 5000
