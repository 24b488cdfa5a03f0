"""A jump does not move the clock, so inputs that follow it are said to be unseen."""

import textwrap

import pytest

from batchfit.programs.source_clocks import lines_that_follow_the_clock
from batchfit.programs.source_lines import Source

CALL = "report(model(x), time.time() - start)"
FOLLOWING = {
    "a warm-up": "warm = min(1, (time.time() - start) / 600)\nx = data[:, : int(40 + 100 * warm)]",
    "a stage": "n = 40\nif time.monotonic() > later:\n    n = 140\nx = data[:, :n]",
    "two readings": "now = datetime.now()\nx = data[:, : length_at((now - start).seconds)]",
    "a sum of steps' times": "a = time.time()\nb = time.time()\nspent += b - a\nx, y = get_batch(spent / budget)",
    "a method": "def progress(self):\n    return (perf_counter() - self.start) / 600\nx = cut(data, self.progress())",
    "an entry": "x['ids'] = x['ids'][:, : int(time.time() - start)]",
}
NOT_FOLLOWING = {
    "a log": "dt = time.time() - start\nprint(dt)\nx = data",
    "a learning rate": "group['lr'] = schedule((time.time() - start) / budget)\nx = data",
    "a deadline": "if time.time() - start > limit:\n    stop = True\nx = data",
    "a seed": "seed = int(time.time())\nx = draw(data, seed)",
    "another function's name": "def timed():\n    x = time.time() - start\nx = data",
    "a reading whose name is used again": "x = time.time()\nprint(time.time() - x)\nx = data",
}


@pytest.mark.parametrize("name", [*FOLLOWING, *NOT_FOLLOWING])
def test_an_input_follows_the_clock_only_if_the_time_that_passed_flows_into_it(tmp_path, name):
    text = "for step in steps:\n" + textwrap.indent((FOLLOWING | NOT_FOLLOWING)[name] + "\n" + CALL, "    ")
    (tmp_path / "train.py").write_text(text)
    last = len(text.splitlines())
    found = lines_that_follow_the_clock(Source(str(tmp_path / "train.py")), {last}, {"model"})
    assert found == [last] * (name in FOLLOWING)


@pytest.mark.parametrize(("length", "is_validated"), [("2 + int(passed / 60)", False), ("2", True)])
def test_a_schedule_by_the_clock_is_not_validated(script, length, is_validated):
    result = script(f"""
        import time

        start = time.time()
        for number in range(200_000):
            passed = time.time() - start
            loss = model(torch.ones(size, {length}, 4)).sum()
            loss.backward()
            optimizer.step()
    """).size()
    assert result.validated == is_validated
    assert any("follows the time that has passed" in gap for gap in result.unseen) != is_validated
