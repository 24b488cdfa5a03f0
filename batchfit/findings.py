"""What a validated trial's measurements say about the real run."""

from __future__ import annotations

from collections.abc import Iterator

from batchfit.meter import Meter
from batchfit.records import MemoryUse
from batchfit.units import MIB, format_bytes

_WORTH_MENTIONING_BYTES = 128 * MIB


def findings(meter: Meter, memory: MemoryUse) -> Iterator[str]:
    peak, budget, phases = meter.peak_bytes, meter.budget_bytes, meter.phase_bytes
    tensor_peak = max(phases.values(), default=None)
    if growth := meter.growth_bytes():
        when = "in the end"
        if budget and tensor_peak:
            when = f"at about step {len(meter.steps) + max(0, budget - tensor_peak) // growth + 1:,}"
        yield (
            f"Memory grows by {format_bytes(growth)} with every step, and would run out {when}. "
            "Something keeps tensors from each step: store loss.item() or tensor.detach().cpu() instead."
        )
    later = meter.steps[len(meter.steps) // 2 :]
    if len(meter.steps) > 4 and later[-1].compilations > later[0].compilations:
        yield (
            f"torch.compile keeps recompiling: {later[-1].compilations - later[0].compilations} new graph(s) in the "
            f"last {len(later) - 1} of {len(meter.steps)} steps. Past its recompile limit the run falls back to eager "
            "mode, which needs more memory. TORCH_LOGS=recompiles shows what changes."
        )
    if budget is None:
        yield f"{meter.device.spec.name} reports no memory figures, so the margin could not be applied."
    if not (budget and peak and tensor_peak):
        return

    if tensor_peak + meter.output_bytes > budget:
        yield (
            f"The model's output takes {format_bytes(meter.output_bytes)}, more than the margin leaves. Keep only the "
            "loss (loss = model(...).loss, or del the output before backward), or pass your own step."
        )
    if meter.job.accumulation_steps == 1 and phases.get("forward", 0) + meter.freed_gradients_bytes > budget:
        yield (
            f"Call zero_grad() before the forward pass: after it, the last step's gradients "
            f"({format_bytes(memory.gradients_bytes)}) would not fit beside the activations."
        )
    if peak - tensor_peak > max(0.25 * peak, _WORTH_MENTIONING_BYTES) and peak > 0.8 * budget:
        yield (
            f"Reserved memory ({format_bytes(peak)}) far exceeds allocated memory ({format_bytes(tensor_peak)}): the "
            "cache is fragmented. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad to fewer shapes."
        )
    others = max((used for phase, used in phases.items() if phase != "optimizer"), default=0)
    if (extra := phases.get("optimizer", 0) - others) > 0.05 * budget:
        yield (
            f"The optimizer's temporaries set the peak, {format_bytes(extra)} above the rest of the step, at any batch "
            "size. fused=True or foreach=False needs less."
        )
