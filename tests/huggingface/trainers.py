"""Small Trainers, some with the traits of TRL's and sentence-transformers'."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler


class Tagger(nn.Module):
    """The logits of a sample take 128 KiB."""

    def __init__(self, width=8):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(8, width), nn.Linear(width, 2048))

    def forward(self, input_ids, labels=None):
        logits = self.net(input_ids)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def rows(count, length=16):
    tokens = torch.ones(length, dtype=torch.long)
    return [{"input_ids": tokens, "labels": tokens} for _ in range(count)]


def arguments(kind=transformers.TrainingArguments, **options):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    return kind(output_dir="out", **quiet | options)


def run_out_above(size, most):
    if size > most:
        torch.empty(1 << 40)


class Preference(transformers.Trainer):
    """A reference model in mixed precision, data that the constructor prepares, and a loss with in-batch negatives."""

    def __init__(self, model, args, texts, callbacks):
        data = self.prepared(texts)
        super().__init__(model, args, train_dataset=data, eval_dataset={"a": data, "b": data[:3]}, callbacks=callbacks)
        self.reference = self.accelerator.prepare_model(copy.deepcopy(model), evaluation_mode=True)
        self.can_return_loss, self.label_names = True, []  # over what the base constructor set

    def prepared(self, texts):
        return [rows(1, len(text.split()))[0] for text in texts]

    def evaluate(self, eval_dataset=None, **options):
        is_raw = eval_dataset is not None and not isinstance(eval_dataset, str)
        return super().evaluate(self.prepared(eval_dataset) if is_raw else eval_dataset, **options)

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        assert (self.can_return_loss, self.label_names) == (True, [])
        run_out_above(len(inputs["input_ids"]), 4 if model.training else 3)
        with torch.no_grad():
            reference = self.reference(**inputs)["logits"]
        assert reference.dtype == torch.float32 and torch.equal(reference, reference.bfloat16().float())
        logits = model(**inputs)["logits"]
        loss = F.cross_entropy(logits[:, 0] @ (logits - reference)[:, 1].T, torch.arange(len(logits)))
        return (loss, {}) if return_outputs else loss


class EpochSampler(BatchSampler):
    """As sentence-transformers' default, it adds attributes only."""


class Pairs(transformers.Trainer):
    """Two fields, whose longest samples are in different batches until the data is shuffled."""

    def get_train_dataloader(self):
        sampler = EpochSampler(SequentialSampler(self.train_dataset), self.args.train_batch_size, False)
        return self.accelerator.prepare(DataLoader(self.train_dataset, batch_sampler=sampler, collate_fn=padded))

    def compute_loss(self, model, inputs, **_):
        run_out_above(inputs["input_ids"].numel() + inputs["labels"].numel(), 300)
        return model(inputs["input_ids"], inputs["input_ids"])["loss"]


def padded(samples):
    return {name: nn.utils.rnn.pad_sequence([sample[name] for sample in samples], True) for name in samples[0]}
