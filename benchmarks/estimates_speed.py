"""How long ``batchfit estimate`` takes from a cold start, and how much of the host's memory all its processes hold."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

_CASES = {
    "resnet50": ["--gpu", "RTX 3090"],
    "llama_8b_lora": ["--gpu", "A100-80GB"],
    "llama_70b": ["--gpu", "1TiB", "--max-size", "1"],
}


def speed(arguments):
    for name, options in _CASES.items():
        if not arguments.only or name in arguments.only:
            yield {"name": name} | _watched(
                [sys.executable, "-m", "batchfit", "estimate", f"{__name__}:{name}", *options]
            )


def _watched(command):
    """Workers are killed rather than waited for, so their time is read while they live."""
    started, cpu_seconds, ram_bytes = time.monotonic(), {}, 0
    with subprocess.Popen(
        [*command, "--quiet"], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True
    ) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [parent := psutil.Process(run.pid), *parent.children(recursive=True)]
                cpu_seconds |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
                ram_bytes = max(ram_bytes, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        seconds, report = time.monotonic() - started, run.stdout.read()
    if run.returncode:
        raise RuntimeError(f"{command} exited with status {run.returncode}")
    verdict = next(line for line in report.splitlines() if line.startswith("Batch size"))
    return {"seconds": seconds, "cpu_seconds": sum(cpu_seconds.values()), "ram_mib": ram_bytes >> 20, "said": verdict}


def resnet50():
    import torchvision

    from benchmarks.data import Fixed

    return torchvision.models.resnet50(), Fixed(5000, 3, 224, 224)


def llama_8b_lora():
    from peft import LoraConfig, get_peft_model

    model = _llama(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32)
    lora = LoraConfig(r=16, target_modules=["q_proj", "v_proj"], lora_dropout=0.05, task_type="CAUSAL_LM")
    return get_peft_model(model, lora), _texts()


def llama_70b():
    model = _llama(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64)
    model.gradient_checkpointing_enable()
    return model, _texts()


def _llama(**sizes):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**sizes, vocab_size=128256, num_key_value_heads=8, use_cache=False)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _texts():
    import torch

    tokens = torch.ones(1024, dtype=torch.long)
    return [{"input_ids": tokens, "attention_mask": tokens, "labels": tokens}] * 1000
