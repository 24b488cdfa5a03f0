"""The sampler and the stored form. The buckets are made by hand."""

import json
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

from batchfit import Buckets
from batchfit.core.mixture import LengthRange
from batchfit.core.records import Limit

RANGE_OF_SAMPLE = [0, 1, 0, 0, 2] * 13


def buckets(sizes=(8, 4, 2), range_of_sample=RANGE_OF_SAMPLE):
    counts = Counter(range_of_sample)
    ranges = [LengthRange((10 * 2**number,), size, counts[number]) for number, size in enumerate(sizes)]
    return Buckets(["x"], ranges, range_of_sample, 80, 2, Limit.MEMORY, True, [], [], [], "cpu", 1, 2, [])


def samples(batches):
    return sorted(key for batch in batches for key in batch)


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_has_every_sample_once_in_batches_of_one_range(shuffle):
    sampler = buckets().batch_sampler(shuffle)
    first, second = list(sampler), list(sampler)
    assert samples(first) == samples(second) == list(range(65))
    assert len(first) == len(second) == len(sampler) == 5 + 4 + 7
    assert (sorted(map(sorted, first)) != sorted(map(sorted, second))) == shuffle
    for batch in first:
        (number,) = {RANGE_OF_SAMPLE[key] for key in batch}
        assert len(batch) <= (8, 4, 2)[number]
        assert len(batch) > 1 or number == 2  # 13 = 4 + 4 + 3 + 2


def test_the_seed_and_the_epoch_decide_the_order_also_with_workers():
    sampler, resumed = buckets().batch_sampler(seed=5), buckets().batch_sampler(seed=5)
    loader = DataLoader(range(65), batch_sampler=sampler, num_workers=1)
    epochs = [[batch.tolist() for batch in loader] for _ in range(2)]
    resumed.set_epoch(1)
    assert list(resumed) == epochs[1]
    assert list(buckets().batch_sampler(seed=6)) != epochs[0]


@pytest.mark.parametrize("world_size", [2, 3, 5, 7])
def test_ranks_share_the_samples_in_equal_numbers_of_steps(world_size):
    samplers = [buckets().batch_sampler(rank=rank, world_size=world_size) for rank in range(world_size)]
    for _ in range(2):
        shares = list(map(list, samplers))
        assert {len(share) for share in shares} == {len(samplers[0])}
        assert samples(batch for share in shares for batch in share) == list(range(65))


def test_samples_repeat_only_where_no_batch_can_be_split():
    shares = [list(buckets((1,), [0] * 4).batch_sampler(rank=rank, world_size=3)) for rank in range(3)]
    assert list(map(len, shares)) == [2, 2, 2]
    assert set(samples(batch for share in shares for batch in share)) == set(range(4))


def test_the_process_group_is_asked_when_the_epoch_begins(monkeypatch):
    sampler = buckets().batch_sampler()
    for name, value in (("is_initialized", True), ("get_rank", 1), ("get_world_size", 2)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert list(sampler) == list(buckets().batch_sampler(rank=1, world_size=2))
    assert len(buckets().batch_sampler(world_size=1)) == 16


@pytest.mark.parametrize("place", [{"rank": 0}, {"world_size": 2}, {"rank": 2, "world_size": 2}, {"world_size": 0}])
def test_a_rank_that_cannot_be_is_refused(place):
    with pytest.raises(ValueError, match="world_size"):
        buckets().batch_sampler(**place)


def test_it_comes_back_from_json_whole():
    text = buckets().to_json()
    assert json.loads(text)["schema"] == 1
    assert Buckets.from_json(text) == buckets()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda stored: stored.update(schema=2), "Upgrade"),
        (lambda stored: stored.pop("ranges"), "ranges"),
        (lambda stored: stored["range_of_sample"].append(7), "does not agree"),
        (lambda stored: stored["ranges"][0].update(batch_size=0), "batch_size"),
    ],
)
def test_a_damaged_file_is_refused(change, said):
    change(stored := json.loads(buckets().to_json()))
    with pytest.raises(ValueError, match=said):
        Buckets.from_json(json.dumps(stored))


def test_lightning_trains_on_it_and_sets_its_epoch():
    lightning, seen = pytest.importorskip("lightning"), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch.tolist())
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    sampler, expected = buckets().batch_sampler(), buckets().batch_sampler()
    sampler.set_epoch(9)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet)
    trainer.fit(Module(), DataLoader(range(65), batch_sampler=sampler))
    assert seen == [*expected, *expected]


def test_the_hugging_face_trainer_trains_on_it(tmp_path):
    transformers, seen = pytest.importorskip("transformers"), []

    class Model(torch.nn.Linear):
        def forward(self, key):
            seen.append(key.tolist())
            return {"loss": self.weight.sum()}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader([{"key": key} for key in range(65)], batch_sampler=buckets().batch_sampler())

    arguments = transformers.TrainingArguments(tmp_path, num_train_epochs=2, use_cpu=True, save_strategy="no")
    Trainer(Model(1, 1), arguments, train_dataset=range(65)).train()
    expected = buckets().batch_sampler()
    assert seen == [*expected, *expected]
