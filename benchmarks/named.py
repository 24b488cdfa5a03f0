"""The named workloads."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks import models
from benchmarks.data import Fixed, Sequences, lengths, pad
from benchmarks.workload import Workload


def resnet50():
    import torchvision

    return torchvision.models.resnet50()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):  # values do not change memory, and drawing them takes seconds
        model = GPT2LMHeadModel(GPT2Config(use_cache=False))
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.detach().zero_()
    return model


def language_model_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[1]).loss


def compiled_tagger():
    return torch.compile(models.Tagger(256, 2, 8000))


def half_frozen():
    model = nn.Sequential(models.mlp(32, 512, 10, classes=512), models.token_mlp(512, 512, 1))
    model[0].requires_grad_(False)
    return model


def accumulating():
    return {"accumulate_grad_batches": 4}


def averaging():
    from lightning.pytorch.callbacks import EMAWeightAveraging

    return {"callbacks": [EMAWeightAveraging(device="cuda")]}


def unfreezing():
    from lightning.pytorch.callbacks import BaseFinetuning

    class UnfreezeInSecondEpoch(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.model[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.model[0], optimizer)

    return {"callbacks": [UnfreezeInSecondEpoch()]}


def _labelled(values):
    return TensorDataset(values, torch.zeros(len(values), dtype=torch.long))


def named_workloads():
    """In ordered data, a long sample is kept out of the short last batch, where it would flatter the maximum."""
    tagger = partial(models.Tagger, 256, 4, 8000)
    wide = partial(models.token_mlp, 32, 2048, 16)
    workloads = [
        Workload("resnet50", 8192, resnet50, Fixed(500, 3, 224, 224)),
        Workload(
            "gpt2",
            8192,
            gpt2,
            Sequences(lengths(400, 16, 32, outlier=80) + lengths(100, 16, 32, seed=1)),
            step=language_model_loss,
            collate=pad,
            shuffle=False,
        ),
        Workload(
            "encoder-decoder",
            8192,
            partial(models.Translator, 256, 3, 8000),
            Sequences(lengths(2000, 10, 50, outlier=160), lengths(2000, 10, 50, outlier=120, seed=1)),
            collate=pad,
            precision="bf16-mixed",
        ),
        Workload(
            "dlrm",
            4096,
            partial(models.Recommender, 16, 100_000, 64, 1024),
            _labelled(torch.zeros(100_000, 16, dtype=torch.long)),
        ),
        Workload("variable-length", 8192, tagger, Sequences(lengths(4000, 8, 256)), collate=pad),
        Workload(
            "heavy-validation",
            8192,
            tagger,
            Sequences(lengths(2000, 16, 48)),
            collate=pad,
            val_dataset=Sequences(lengths(600, 16, 48, outlier=768) + lengths(1400, 16, 48, seed=1)),
        ),
        Workload("accumulation", 4096, wide, Fixed(1600, 64, 32), trainer_options=accumulating),
        Workload("weight-averaging", 4096, wide, Fixed(800, 64, 32), trainer_options=averaging),
        Workload("unfreezing", 4096, half_frozen, Fixed(3000, 256, 32), trainer_options=unfreezing),
        Workload("compiled", 4096, compiled_tagger, Sequences([128] * 1200), collate=pad),
        Workload("kernel-limit", 8192, models.TinyAttention, _labelled(torch.ones(140_000, 4))),
        # Of an 8 GiB card, another process holds 5.
        Workload(
            "shared-device", 3072, partial(models.convolutional, 32, 6), Fixed(1000, 3, 96, 96), precision="16-mixed"
        ),
    ]
    return {workload.name: workload for workload in workloads}
