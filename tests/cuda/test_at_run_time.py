"""The Accumulator, the Hugging Face Trainer, sweeps and several ranks, on the GPU."""

import contextlib
import os
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import batchfit
from benchmarks import models
from benchmarks.named import named_workloads
from tests.support.gpu import MIB, another_process_holding
from tests.support.small import loss


def train_while_another_process_arrives():
    model, sizes = models.token_mlp(32, 1024, 8).cuda(), []
    optimizer, accumulator = torch.optim.AdamW(model.parameters()), batchfit.Accumulator(model, 128)
    with contextlib.ExitStack() as other:
        for number in range(12):
            if number == 2:
                torch.cuda.empty_cache()
                other.enter_context(another_process_holding(leaving_mib=1500))
            if number == 6:
                other.close()
            sizes.append([])
            optimizer.zero_grad()
            batch = torch.ones(256, 256, 32), torch.zeros(256, dtype=torch.long)
            accumulator.backward(lambda model, part: sizes[-1].append(len(part[0])) or loss(model, part), batch)
            optimizer.step()
    return sizes


def test_a_run_completes_while_another_process_takes_memory_midway(gpu):
    if gpu.is_sliced:
        pytest.skip("the other process would fill the whole card")
    sizes = gpu.run(4096, train_while_another_process_arrives)
    assert sizes[1] == sizes[-1] == [128, 128]
    assert sizes[2] == [128, 64, 64, 64, 64]


def parts_when_lack_of_memory_reads(message, count):
    """The allocator's error is real. Only its text is another machine's."""
    model, sizes = torch.nn.Linear(1, 1).cuda(), []
    model(torch.ones(2, 1).cuda()).mean().backward()  # or cuBLAS's workspaces would pin a large block

    def step(model, part):
        sizes.append(len(part))
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(len(part) * count * MIB, dtype=torch.uint8, device="cuda")
            return model(part).mean()
        raise RuntimeError(message)

    batchfit.Accumulator(model, 4).backward(step, torch.ones(4, 1))
    return sizes


ON_MIG = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":995'
NO_ENGINE = "GET was unable to find an engine to execute this computation"


@pytest.mark.parametrize("message", [ON_MIG, NO_ENGINE])
def test_the_accumulator_recovers_from_lack_of_memory_in_other_words(gpu, message):
    assert gpu.run(2048, parts_when_lack_of_memory_reads, message, 600) == [4, 2, 2]


def test_a_doubtful_error_that_a_lone_sample_meets_too_passes_through(gpu):
    with pytest.raises(RuntimeError, match=f"^{NO_ENGINE}"):
        gpu.run(2048, parts_when_lack_of_memory_reads, NO_ENGINE, 4000)


def hugging_face_run(tuned):
    import transformers

    class Counting(transformers.Trainer):
        def __init__(self, sizes, **arguments):
            super().__init__(**arguments)
            self.sizes = sizes

        def compute_loss(self, model, inputs, **named):
            if model.training:
                self.sizes.append(len(inputs["input_ids"]))
            return super().compute_loss(model, inputs, **named)

    def pad(samples):
        tokens = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
        return {"input_ids": tokens, "labels": tokens}

    data = [{"input_ids": torch.ones(512 if index == 1000 else 32, dtype=torch.long)} for index in range(1024)]
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8000, n_embd=256, n_layer=4, n_head=4))
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=128, save_strategy="no", fp16=True, disable_tqdm=True
    )
    trainer = Counting([], model=model, args=arguments, data_collator=pad, train_dataset=data, eval_dataset=data[:200])
    result = batchfit.huggingface.tune(trainer, progress=False) if tuned else None
    assert not os.listdir("out")
    trainer.train()
    trainer.evaluate()
    return result, trainer.sizes, trainer.state.global_step


def test_the_trainer_keeps_its_effective_batch_with_no_restart(gpu):
    pytest.importorskip("transformers")
    assert not gpu.survives(4096, hugging_face_run, False)
    result, sizes, updates = gpu.run(4096, hugging_face_run, True)
    assert result.plan.effective_batch_size == 128
    assert result.plan.accumulation_steps > 1
    assert (sizes, updates) == ([result.batch_size] * (3 * 1024 // result.batch_size), 24)
    assert any("sample 1000" in text for text in result.assumptions)


LEAKED = []


def leaky_run(number):
    LEAKED.append(torch.empty(900 * MIB, dtype=torch.uint8, device="cuda"))
    return number


def leaky_sweep(isolated):
    return [batchfit.run_isolated(leaky_run, number) if isolated else leaky_run(number) for number in range(2)]


def test_a_sweep_whose_runs_leak_completes_only_with_run_isolated(emulated_gpu):
    assert not emulated_gpu.survives(2048, leaky_sweep, False)
    assert emulated_gpu.run(2048, leaky_sweep, True) == [0, 1]


DLRM = replace(named_workloads()["dlrm"], model=partial(models.Recommender, 3, 20_000, 64, 1536))


def dlrm(compiled):
    model = DLRM.model()
    return torch.compile(model) if compiled else model


def twenty_steps(rank, plan, compiled):
    torch.cuda.set_device(rank)
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/group", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(dlrm(compiled).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        optimizer.zero_grad()
        for micro_step in range(plan.accumulation_steps):
            batch = [field.cuda() for field in DLRM.dataset[: plan.micro_batch_size]]
            with model.no_sync() if micro_step < plan.accumulation_steps - 1 else contextlib.nullcontext():
                DLRM.step(model, batch).backward()
        optimizer.step()
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that shuts down around them


def plan_and_train_on_two_ranks(compiled):
    if torch.cuda.device_count() < 2:
        return None
    with another_process_holding(500, device=1):
        result = batchfit.find_batch_size(
            dlrm(compiled), DLRM.dataset, DLRM.step, world_size=2, target_batch_size=72_000
        )
        torch.multiprocessing.start_processes(twenty_steps, (result.plan, compiled), nprocs=2)
    return result


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_dlrm_plan_survives_20_steps_on_two_unequal_ranks(gpu, compiled):
    result = gpu.run(3072, plan_and_train_on_two_ranks, compiled) or pytest.skip("needs two GPUs")
    assert (result.plan.effective_batch_size, result.plan.world_size, result.limited_by) == (72_000, 2, "memory")
    assert result.budget_bytes < (3072 - 1000) * MIB  # the tighter rank's
    assert all(result.trials[-1].rank_peak_bytes)
