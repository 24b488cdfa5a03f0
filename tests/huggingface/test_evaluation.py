"""Evaluation has a size of its own, and what it gathers counts at its real length."""

import os

import pytest
import torch
import transformers

import batchfit
from batchfit.huggingface import tune
from tests.huggingface.trainers import Tagger, arguments, rows


def use_share_of_one_gpu(share):
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    torch.cuda.set_per_process_memory_fraction(share)


def tuned_run(trainer):
    """The warnings, both sizes, and how many predictions each evaluation scored."""
    seen, args = [], trainer.args
    trainer.compute_metrics = lambda result: seen.append(len(result.predictions)) or {}
    warnings = tune(trainer, progress=False).warnings
    trainer.train()
    return warnings, args.per_device_train_batch_size, args.per_device_eval_batch_size, seen


def language_model_run():
    use_share_of_one_gpu(0.3)
    config = transformers.GPT2Config(vocab_size=4096, n_embd=128, n_layer=2, n_head=4, use_cache=False)
    sizes = {"per_device_train_batch_size": 256, "per_device_eval_batch_size": 4, "eval_accumulation_steps": 10}
    args = arguments(**sizes, max_steps=3, eval_strategy="steps", eval_steps=3)
    data = {"train_dataset": rows(2048, 128), "eval_dataset": rows(384, 128)}
    return tuned_run(transformers.Trainer(transformers.GPT2LMHeadModel(config), args, **data))


def tagger_run(samples, size, **options):
    use_share_of_one_gpu(0.1)  # 200 MiB, so that little reaches the host
    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": size}
    args = arguments(**{**sizes, "max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, **options})
    return tuned_run(transformers.Trainer(Tagger(), args, train_dataset=rows(64), eval_dataset=rows(samples)))


def test_an_evaluation_size_that_fits_is_kept(emulated_gpu):
    assert emulated_gpu.run(4096, language_model_run) == ([], 64, 4, [384])


def test_a_size_whose_gathered_logits_do_not_fit_is_lowered(emulated_gpu):
    # Eight batches of 128 are 128 MiB, and joining them takes twice that. One batch alone fits easily.
    warnings, training, evaluation, seen = emulated_gpu.run(2048, tagger_run, 1100, 128, eval_accumulation_steps=8)
    assert (training, seen) == (8, [1100])
    assert 40 <= evaluation < 96
    assert any(f"per_device_eval_batch_size=128, so that is now {evaluation}" in warning for warning in warnings)


def test_logits_that_fit_at_no_size_are_named(emulated_gpu):
    with pytest.raises(batchfit.DoesNotFitError, match=r"logits and labels of 8,000 samples.*eval_accumulation_steps"):
        emulated_gpu.run(2048, tagger_run, 8000, 2)


def test_they_only_warn_where_training_does_not_evaluate(emulated_gpu):
    warnings, training, *_ = emulated_gpu.run(2048, tagger_run, 8000, 1, eval_strategy="no")
    assert training == 8
    assert any("8,000 samples" in warning and "evaluate() would fail" in warning for warning in warnings)
