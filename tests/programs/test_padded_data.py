"""Samples of one shape, whose real lengths only their values tell. On the CPU, up to size 16."""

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
