"""A jump moves a count on, whatever it is kept in. On the CPU, up to size 16."""

import pytest

FORMS = {
    "pair": ("a, b = 0, 0", "a, b = a + 1, b + len(x)", "a"),
    "entry": ("log = {}", "log['n'] = log.get('n', 0) + 1", "log['n']"),
    "Counter": ("tally = collections.Counter()", "tally.update(steps=1)", "tally['steps']"),
    "frozen": ("frozen = Frozen()", "frozen = dataclasses.replace(frozen, step=frozen.step + 1)", "frozen.step"),
    "named tuple": ("named = Named(0)", "named = named._replace(step=named.step + 1)", "named.step"),
    "returned": ("returned = 0", "returned = advanced(returned)", "returned"),
    "tensor": ("calls = torch.tensor(0)", "calls.add_(1)", "int(calls)"),
    "array": ("array = numpy.zeros(2, dtype=int)", "array[0] += 1", "int(array[0])"),
    "list": ("losses = []", "losses.append(0.5)", "len(losses)"),
    "progress bar": ("bar = tqdm(file=io.StringIO())", "bar.update()", "bar.n"),
    "generator": ("schedule = counting()", "given = next(schedule)", "given"),
    "two names": ("shared = alias = types.SimpleNamespace(n=0)", "shared.n += 3; alias.n -= 2", "shared.n"),
}
HEAD = """
import collections, dataclasses, io, types, numpy
from tqdm import tqdm

@dataclasses.dataclass(frozen=True)
class Frozen:
    step: int = 0

Named = collections.namedtuple("Named", "step")

def counting():
    count = 0
    while True:
        count += 1
        yield count

def advanced(returned):
    return returned + 1
"""
LOOP = """
for epoch in range(3):
    for (x,) in DataLoader(TensorDataset(torch.ones(160_000, 4)), size):
        train(x)
"""


def test_every_form_of_count_ends_where_the_real_run_does(script):
    starts, updates, readings = zip(*FORMS.values(), strict=True)
    body = "".join(f"        {update}\n" for update in updates)
    program = script(HEAD + "\n".join(starts) + LOOP + body + f"note('end', {', '.join(readings)})")
    result = program.size()
    assert dict(zip(FORMS, program.notes(16)[-1][1:], strict=True)) == dict.fromkeys(FORMS, 30_000)
    assert result.validated and result.coverage.steps < 100


def test_a_value_with_a_cap_is_not_carried_past_it(script):
    program = script("""
        class Curriculum:
            steps, length = 0, 1

            def advance(self):
                self.steps += 1
                self.length = min(1 + self.steps, 40)

        def grown(width):
            return min(width + 1, 40)

        curriculum, width = Curriculum(), 1
        for (x,) in DataLoader(TensorDataset(torch.ones(160_000, 4)), size):
            note("train", curriculum.length, width)
            train(x[:, None].expand(-1, curriculum.length + width, -1))
            curriculum.advance()
            width = grown(width)
    """)
    program.size()
    assert max(max(note[1:]) for note in program.notes(16)) == 40


def test_a_value_that_closes_in_on_its_goal_gets_there(script):
    program = script("""
        share = 0.0
        for (x,) in DataLoader(TensorDataset(torch.ones(160_000, 4)), size):
            train(x)
            share = share + (1 - share) * 1e-4
        note("end", round(share, 3))
    """)
    program.size()
    assert program.notes(16)[-1] == ["end", round(1 - (1 - 1e-4) ** 10_000, 3)]


def test_counts_in_a_dataset_and_a_collate_function_move_on(script):
    program = script("""
        class Rows:
            served = 0

            def __len__(self):
                return 160_000

            def __getitem__(self, index):
                self.served += 1
                return torch.ones(4)

        calls = 0

        def collate(samples):
            global calls
            calls += 1
            return torch.stack(samples)

        rows = Rows()
        for epoch in range(3):
            for x in DataLoader(rows, size, collate_fn=collate):
                train(x)
        note("end", calls, rows.served)
    """)
    result = program.size()
    _, calls, served = program.notes(16)[-1]
    assert (calls, served) == pytest.approx((30_000, 480_000), rel=0.001) and result.coverage.steps < 2000


def test_an_optimizers_own_counts_move_on(script):
    program = script("""
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in range(3):
            for (x,) in DataLoader(TensorDataset(torch.ones(160_000, 4)), size):
                train(x)
                optimizer.param_groups[0]["lr"] *= 0.9999
        steps = [int(state["step"]) for state in optimizer.state.values()]
        note("end", steps, round(optimizer.param_groups[0]["lr"] * 1000, 3))
    """)
    result = program.size()
    assert program.notes(16)[-1] == ["end", [30_000, 30_000], round(0.9999**30_000, 3)]
    assert result.validated and result.coverage.steps < 3000


def test_work_that_an_optimizer_begins_late_is_met(script):
    program = script("""
        class Preconditioned(torch.optim.Optimizer):
            def step(self):
                for parameter in self.param_groups[0]["params"]:
                    state = self.state[parameter]
                    state["step"] = state.get("step", 0) + 1
                    if state["step"] > 17_300:
                        note("preconditions", len(parameter.shape))

        optimizer = Preconditioned(model.parameters(), {})
        for epoch in range(3):
            for (x,) in DataLoader(TensorDataset(torch.ones(160_000, 4)), size):
                train(x)
        note("end", [state["step"] for state in optimizer.state.values()])
    """)
    program.size()
    assert {note[1] for note in program.notes(16) if note[0] == "preconditions"} == {1, 2}
    assert program.notes(16)[-1] == ["end", [30_000, 30_000]]
