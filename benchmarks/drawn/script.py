"""Draw a script from a seed. ``python -m benchmarks.drawn.script SEED`` prints it."""

import math
import random
import sys
from dataclasses import dataclass

from benchmarks.drawn.data import draw_data
from benchmarks.drawn.loops import LOOPS, WEIGHTS, loop_pieces
from benchmarks.drawn.surprises import draw_surprises
from benchmarks.drawn.text import fill, tidy, with_imports

_MIB = 1 << 20
_OVERHEAD_MIB = 400  # the context, cuBLAS's workspaces, the weights and the optimizer's state
_SCRIPT = """
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
$arguments = parser.parse_args()
$seeding
device = torch.device("cuda")
VOCABULARY = 32
$run_length

$dataset

$stream_class

$batching

$model = nn.Sequential(
    nn.Embedding(VOCABULARY, 32),
    $layers
).to(device)

$helpers

$resume

$loop
$ending
print("done")
"""
_BLOCK = "nn.Linear(32, $width),\nnn.$activation(),\nnn.Linear($width, {}),"
_CHOICES = {
    "arguments": ["args", "opts", "config", "flags"],
    "model": ["model", "net", "encoder", "student"],
    "optimizer": ["optimizer", "opt", "optim"],
    "corpus": ["corpus", "token_ids", "shard"],
    "samples": ["samples", "train_set", "documents", "examples"],
    "collate": ["collate", "pad_batch", "to_matrix"],
    "loader": ["loader", "train_loader", "train_dl", "feed"],
    "iterator": ["batches", "data_iter", "supply"],
    "batch": ["batch", "item", "chunk", "xb"],
    "tokens": ["tokens", "x", "ids", "seq"],
    "output": ["logits", "out", "prediction"],
    "loss": ["loss", "objective", "cost"],
    "step_name": ["step", "it", "iter_num", "n_updates", "t", "tick"],
    "epoch_name": ["epoch", "ep", "sweep", "lap"],
    "seen_name": ["samples_seen", "consumed", "n_done", "cur_nimg"],
    "EPOCHS": ["EPOCHS", "num_epochs", "PASSES"],
    "STEPS": ["MAX_STEPS", "max_iters", "TOTAL", "horizon"],
    "SAMPLES": ["TRAIN_SAMPLES", "budget", "total_examples"],
    "Runner": ["Runner", "Engine", "Solver", "Experiment"],
    "extend": ["extend", "pad_to", "lengthen"],
    "evaluate": ["evaluate", "validate", "report_quality"],
    "kept": ["features", "history", "collected"],
    "checkpoint": ["last.pt", "state.pth", "snapshot.bin"],
    "activation": ["GELU", "SiLU"],
    "loss_formula": ["F.cross_entropy($output.flatten(0, 1), $tokens.flatten())", "$output.square().mean()"],
    "new_optimizer": [
        "torch.optim.AdamW($net.parameters(), lr=3e-4)",
        "torch.optim.Adam($net.parameters(), fused=True)",
        "torch.optim.SGD($net.parameters(), lr=0.05, momentum=0.9)",
    ],
}
_SLEEPS = {"none": None, "proportional": "len($tokens) / $samples_per_second", "fixed": "$step_seconds"}
_SURPRISE_BLOCKS = ("helpers", "resume", "on_resume", "before_forward", "after_forward", "after_step", "ending")


@dataclass
class Script:
    text: str
    traits: dict
    memory_mib: int
    intended_size: int  # roughly the largest that survives
    resumes: bool


def draw_script(seed):
    rng = random.Random(seed)
    loop_name = rng.choices(list(LOOPS), WEIGHTS)[0]
    loop = LOOPS[loop_name]
    data_kind = rng.choice(loop.data_kinds)
    data = draw_data(data_kind, rng)
    duration = rng.choices(list(_SLEEPS), [0.7, 0.15, 0.15])[0]
    surprises = draw_surprises(rng, data.lengths_vary)
    resumes = any(surprise.kind == "on resume" for surprise in surprises)
    is_seeded = rng.random() < 0.6
    size = round(_log_uniform(rng, 40, 700))

    pieces = {name: rng.choice(options) for name, options in _CHOICES.items()}
    pieces |= data.pieces | loop_pieces(loop_name, data_kind, any("after_step" in one.pieces for one in surprises))
    pieces |= _draw_run_length(rng, loop_name, data, size, resumes, len(surprises))
    factors = [round(rng.uniform(1.3, 3 if len(surprises) == 1 else 2), 2) for _ in surprises]
    memory_mib, shapes, own_figures = _draw_memory(rng, data, size, surprises, factors, pieces["sample_count"])
    pieces |= shapes
    pieces |= {
        "size": "$arguments.batch_size",
        "start": "start" if resumes else "0",
        "seeding": f"torch.manual_seed({seed})\nrandom.seed({seed})" if is_seeded else "",
        "samples_per_second": round(size / _log_uniform(rng, 0.01, 0.1)),
        "step_seconds": round(_log_uniform(rng, 0.02, 0.2), 3),
    }
    pieces |= _surprise_blocks(surprises, own_figures, pieces)
    if sleep := _SLEEPS[duration]:
        pieces["after_forward"] += f"\ntime.sleep({sleep})  # stands for arithmetic, which the emulated GPU leaves out"

    names = [f"{surprise.kind}: {surprise.name}" for surprise in surprises]
    traits = {"loop": loop_name, "data": data_kind, "duration": duration, "surprises": names, "seeded": is_seeded}
    body = fill(_SCRIPT, pieces).replace("range(0 + 1, ", "range(1, ")
    return Script(tidy(_docstring(seed, traits, memory_mib) + with_imports(body)), traits, memory_mib, size, resumes)


def _draw_run_length(rng, loop_name, data, size, resumes, surprise_count):
    """As long as the judge can afford. It runs a resuming script twice."""
    loop = LOOPS[loop_name]
    seconds = 2.5 if loop.is_framework else rng.choices([1.3, 3], [0.85, 0.15])[0]
    if resumes:
        seconds /= 2
    affordable = seconds / (loop.seconds_per_step + size * data.seconds_per_sample)
    batches = max(250, affordable * rng.uniform(0.35, 1))
    accumulation = rng.choice([2, 4]) if loop_name == "accumulating" else 1
    steps, epochs = int(round(batches / accumulation, -1)), rng.randint(2, 8)
    count = int(round(steps * accumulation * size / epochs, -2))
    # A rare step must come often enough to meet the other surprise, which may last for only the end of the run.
    rarest = steps // (3 if surprise_count == 1 else 10)
    return {
        "steps": steps,
        "epochs": epochs,
        "accumulation": accumulation,
        "count": count,
        "sample_count": count * epochs,
        "period": 5 * round(rng.uniform(0.3, 1) * rarest / 5 + 0.5),
        "save_period": 10 * (steps // 50),
        "chance": round(rng.uniform(2, 5) / rarest, 4),
        "threshold": rng.choice([0.6, 0.75, 0.85] if surprise_count > 1 else [0.6, 0.8, 0.9, 0.97]),
    }


def _draw_memory(rng, data, size, surprises, factors, sample_count):
    """The device's MiB, the shapes that fill it at that size, and each surprise's own figures."""
    blocks, width = rng.choice([1, 1, 2]), rng.choice([2048, 3072, 4096, 6144])
    wide_tensors = 2 * blocks + 1  # each block keeps two for the backward pass, which makes one more
    token_bytes = 4 * (wide_tensors * width + 150)
    rarity = rng.uniform(1.5, 4) if data.lengths_vary else 1
    growth = math.prod(factor for one, factor in zip(surprises, factors, strict=True) if one.effect != "holds")
    wanted_bytes = _log_uniform(rng, 1500, 6000) * _MIB
    length = min(256, max(16, 8 * round(wanted_bytes / (size * token_bytes * rarity * growth) / 8)))
    longest = round(length * rarity)
    step_bytes = size * token_bytes * longest * growth

    held_bytes, own_figures = 0, []
    for surprise, factor in zip(surprises, factors, strict=True):
        extra_bytes = (factor - 1) * step_bytes
        if surprise.effect == "holds":
            held_bytes += extra_bytes
        if surprise.name == "diagnostics":
            extra_bytes += step_bytes / wide_tensors  # it comes before the backward pass's tensor
        figures = {
            "factor": factor,
            "increase": round(factor - 1, 2),
            "greatest_length": round(longest * factor),
            "evaluation_length": round(longest * factor * wide_tensors / 2),  # without gradients, two are alive
            "held_rows": int(round(extra_bytes / (4 * 4096), -2)),
            "pile_width": 8 * round(extra_bytes / (4 * sample_count) / 8),
        }
        own_figures.append(figures)
    layers = "\n".join([_BLOCK.format(32)] * (blocks - 1) + [_BLOCK.format("VOCABULARY")])
    shapes = {"layers": layers, "width": width, "shortest": length // 4, "length": length, "longest": longest}
    return _OVERHEAD_MIB + round((step_bytes + held_bytes) / _MIB), shapes, own_figures


def _surprise_blocks(surprises, own_figures, pieces):
    blocks = {name: [] for name in _SURPRISE_BLOCKS}
    for surprise, figures in zip(surprises, own_figures, strict=True):
        for name, text in surprise.pieces.items():
            block = fill(text, pieces | figures | surprise.pieces)
            if block not in blocks[name]:
                blocks[name].append(block)
    return {name: ("\n\n" if name == "helpers" else "\n").join(texts) for name, texts in blocks.items()}


def _docstring(seed, traits, memory_mib):
    surprises = "; ".join(traits["surprises"]) or "none"
    return (
        f'"""Seed {seed}. Loop: {traits["loop"]}. Data: {traits["data"]}. Surprises: {surprises}.\n\n'
        f'tests/emulated_gpu/run --memory {memory_mib} -- python {seed}.py --batch-size SIZE\n"""\n\n'
    )


def _log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


if __name__ == "__main__":
    print(draw_script(int(sys.argv[1])).text, end="")
