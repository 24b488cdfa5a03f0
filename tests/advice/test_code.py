"""The printed lines, executed on the CPU."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler, WeightedRandomSampler

from batchfit.advice.applying import applied
from batchfit.advice.change import Change
from batchfit.advice.checkpointing import checkpointing
from batchfit.advice.code import code_for
from batchfit.advice.cutting import cutting
from batchfit.advice.optimizers import optimizer_changes
from batchfit.advice.survey import Survey
from batchfit.core.records import ChangeName
from batchfit.workloads.user import UserWorkload
from tests.support.small import classifier, labelled, loss

LEAN = Change(ChangeName.LEAN_LOOP, "", loop="lean")


def printed(changes, accumulation_steps=1, evaluates=False, **today):
    workload = UserWorkload(classifier(), labelled(), **today)
    return code_for(changes, workload, Survey(device_kind="cpu", evaluates=evaluates), accumulation_steps)


def executed(code, **names):
    exec(code, names)
    return names


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.up, self.down = nn.Linear(8, width), nn.Linear(width, 8)

    def forward(self, values):
        return values + self.down(self.up(values).tanh().sin())


class Staged(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(nn.Sequential(Block(), Block()), nn.Sequential(Block(16), Block(16)))

    def forward(self, values):
        return self.stages(values)


class Skipping(nn.Module):
    """Its blocks are attributes, as a U-Net's are."""

    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up, self.head = Block(), Block(16), Block(), nn.Linear(8, 2)

    def forward(self, values):
        skipped = self.down(values)
        return self.head(self.up(self.middle(skipped) + skipped))


def flat():
    return nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(8, 8), nn.ReLU(inplace=True))))


def saved_and_gradients(model):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(None) or tensor, lambda tensor: tensor):
        output = model(torch.ones(4, 8))
    return len(saved), torch.autograd.grad(output.sum(), list(model.parameters()))


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (Staged, "for block in [*model.stages[0], *model.stages[1]]:"),
        (lambda: nn.Sequential(nn.Linear(8, 8), Block(), Block(), nn.Linear(8, 2)), "for block in model[1:3]:"),
        (Skipping, "for block in [model.down, model.middle, model.up]:"),
        (flat, "partial(checkpoint_sequential, model, 4,"),  # a third of it would begin with a ReLU in place
    ],
)
def test_checkpointing_saves_less_for_the_same_gradients_and_is_undone(build, said):
    model = build()
    change, (saved, gradients) = checkpointing(model), saved_and_gradients(model)
    assert said in change.model_code
    by_user = executed(printed([change]), model=copy.deepcopy(model))["model"]
    with applied([change], {"model": model}) as changed:
        assert checkpointing(changed["model"]) is None
        in_trials = saved_and_gradients(changed["model"])
    assert saved_and_gradients(by_user)[0] == in_trials[0] < saved == saved_and_gradients(model)[0]
    torch.testing.assert_close(in_trials[1], gradients)


def test_a_hugging_face_model_gets_its_own_switch_and_is_left_without_it():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2))
    before = [(dict(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    change = checkpointing(model)
    assert "_checkpointing_enable(" in change.model_code
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        with applied([change], {"model": model}):
            assert model.transformer.gradient_checkpointing
    assert [(vars(module), len(module._forward_hooks)) for module in model.modules()] == before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_without_blocks_that_python_calls_has_nothing_to_checkpoint():
    assert checkpointing(classifier()) is None
    assert checkpointing(torch.jit.trace(Skipping(), torch.ones(1, 8))) is None


@pytest.mark.parametrize("is_instance", [True, False])
@pytest.mark.parametrize("split", [None, 2])
def test_a_new_optimizer_keeps_the_groups_and_the_fused_one_their_options(split, is_instance):
    def make(parameters):
        listed = list(parameters)
        groups = [{"params": listed[:split]}, *[{"params": listed[split:], "weight_decay": 0}] * bool(split)]
        return torch.optim.AdamW(groups, lr=3e-4, betas=(0.8, 0.9), foreach=True)

    model = classifier()
    old = make(model.parameters())
    fused, lighter = optimizer_changes(old, model, is_modules_own=False)
    for change, kind in ((lighter, torch.optim.Adafactor), (fused, torch.optim.AdamW)):
        with applied([change], {"model": model, "optimizer": old if is_instance else make}) as changed:
            tried = changed["optimizer"] if is_instance else changed["optimizer"](model.parameters())
        by_user = executed(printed([change]), model=model, optimizer=old)["optimizer"]
        assert type(tried) is type(by_user) is kind
        assert tried.state_dict() == by_user.state_dict()
        assert [len(group["params"]) for group in tried.param_groups] == ([2, 2] if split else [4])
    wanted = [group | {"fused": True, "foreach": None} for group in old.state_dict()["param_groups"]]
    assert tried.state_dict()["param_groups"] == wanted
    assert not any(group["fused"] for group in old.param_groups)


def test_optimizers_that_are_light_or_fused_already_are_left_alone():
    model = classifier()
    assert not list(optimizer_changes(torch.optim.SGD(model.parameters(), momentum=0.9), model, False))
    changes = optimizer_changes(torch.optim.Adam(model.parameters(), fused=True), model, False)
    assert [change.name for change in changes] == ["lighter optimizer"]


def pairs(count=400):
    """The longest sources and the longest targets are different rows."""
    return [
        {"name": "x" * (index % 7), "source": torch.ones(1 + index), "target": [1] * (count - index)}
        for index in range(count)
    ]


def test_cutting_leaves_out_one_sample_in_a_hundred_over_all_fields():
    loader = DataLoader(pairs(), 7, shuffle=True, drop_last=True, collate_fn=len)
    change = cutting(loader, 20, can_replace=True)
    assert "len(sample['source']) <= 398 and len(sample['target']) <= 398\n" in change.selection_code
    assert "4 of the 400" in change.cost
    by_user = executed(printed([change]), loader=loader)["loader"]
    with applied([change], {"data": lambda size: DataLoader(loader.dataset, size, collate_fn=len)}) as changed:
        tried = changed["data"](7)
    assert by_user.dataset.indices == tried.dataset.indices == list(range(2, 398))
    assert list(by_user) == list(tried) == [7] * 56
    assert isinstance(by_user.sampler, torch.utils.data.RandomSampler)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(pairs())


class Augmented(list):
    def __getitem__(self, index):
        return torch.ones(int(torch.randint(1, 500, ())))


def test_cutting_gets_no_size_where_it_cannot_be_tried():
    weighted = DataLoader(pairs(), sampler=WeightedRandomSampler([1] * 400, 400))
    assert "rebuilt" in cutting(weighted, 20, True).obstacle
    assert "rebuilt" in cutting(DataLoader(Stream()), 20, True).obstacle
    batched = DataLoader(pairs(), batch_sampler=BatchSampler(SequentialSampler(range(400)), 4, drop_last=False))
    assert "rebuilt" in cutting(batched, 20, True).obstacle
    assert "scan_seconds" in cutting(DataLoader([pair["source"] for pair in pairs()]), 1e-9, True).obstacle


@pytest.mark.parametrize(
    "samples",
    [[torch.ones(5)] * 400, pairs(50), [torch.ones(1 + index % 9) for index in range(400)], Augmented(range(400))],
    ids=["alike", "too few", "no tail", "drawn at random"],
)
def test_cutting_is_left_out_where_it_would_cut_nothing(samples):
    assert cutting(DataLoader(samples, collate_fn=pad_sequence), 20, True) is None


@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_the_lean_loop_trains_as_the_ordinary_one(accumulation_steps):
    model, data = classifier(), labelled()
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for batch in DataLoader(data, 16):
        optimizer.zero_grad()
        loss(twin, batch).backward()
        optimizer.step()
    loader, optimizer = DataLoader(data, 16 // accumulation_steps), torch.optim.SGD(model.parameters(), 0.1)
    executed(printed([LEAN], accumulation_steps), model=model, optimizer=optimizer, loader=loader, step=loss)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("changes", "today", "dtype"),
    [
        ([Change(ChangeName.MIXED_PRECISION, "", precision="16-mixed")], {}, torch.float16),
        ([LEAN], {"precision": "bf16-mixed"}, torch.bfloat16),
    ],
)
def test_training_and_evaluation_are_both_in_the_runs_precision(changes, today, dtype):
    model, seen, loader = classifier(), set(), DataLoader(labelled(), 32)
    model.register_forward_hook(lambda module, _, output: seen.add((module.training, output.dtype)))
    code, optimizer = printed(changes, evaluates=True, **today), torch.optim.SGD(model.parameters())
    executed(code, model=model, optimizer=optimizer, loader=loader, val_loader=loader, step=loss)
    assert seen == {(True, dtype), (False, dtype)}
    assert ("GradScaler" in code) == (dtype is torch.float16)
    assert model.training
