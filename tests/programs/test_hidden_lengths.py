"""Samples whose lengths no loader and no list shows. On the CPU, up to size 16."""

import pytest

from tests.programs.test_loops import widths


def test_a_rare_long_sample_is_found_in_an_array_of_lengths(script):
    program = script("""
        lengths = torch.full((200_000,), 3)
        lengths[123_456] = 70
        for start in range(0, len(lengths), size):
            x = torch.ones(size, lengths[start : start + size].max(), 4)
            train(x)
            note("train", *x.shape[:2])
        note("left as it was", lengths[123_455:123_458].tolist())
    """)
    result = program.size()
    assert 70 in widths(program) and ["left as it was", [3, 70, 3]] in program.notes(16)
    assert result.validated and result.coverage.steps < 100


def test_a_rare_long_sample_is_found_under_the_padding_that_a_step_trims(script):
    program = script("""
        lengths = 2 + torch.arange(40_000) % 17
        lengths[23_456] = 70
        for (mask,) in DataLoader(TensorDataset(torch.arange(90) < lengths[:, None]), size, shuffle=True):
            x = torch.ones(len(mask), mask.sum(1).max(), 4)
            train(x)
            note("train", *x.shape[:2])
    """)
    result = program.size()
    assert max(widths(program)) == 70
    assert result.validated and any("sample 23456" in assumption for assumption in result.assumptions)


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        ("tuple(samples)", "data[start : start + size]"),
        ("{f'id{n}': one for n, one in enumerate(samples)}; keys = list(data)", "map(data.get, keys[start:][:size])"),
    ],
)
@pytest.mark.slow(unless=["tuple("])
def test_a_pass_is_run_whole_where_its_samples_vary_and_cannot_be_chosen(script, data, rows):
    program = script(f"""
        samples = (torch.ones(150 if n == 23_456 else 1 + n * n % 53, 4) for n in range(40_000))
        data = {data}
        for start in range(0, len(data), size):
            x = nn.utils.rnn.pad_sequence(list({rows}), batch_first=True)
            train(x)
            note("train", *x.shape[:2])
    """)
    assert program.size().validated and 150 in widths(program)


def test_samples_that_are_drawn_and_cannot_be_chosen_are_not_validated(script):
    result = script("""
        import random

        data = tuple(torch.ones(1 + n * n % 53, 4) for n in range(40_000))
        for step in range(300):
            train(nn.utils.rnn.pad_sequence(random.choices(data, k=size), batch_first=True))
    """).size()
    assert not result.validated and "Keep the samples in a list or a Dataset" in result.unseen[0]
