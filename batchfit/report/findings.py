"""What a validation's recording says about the real run."""

from collections.abc import Iterator

from batchfit.core.recording import Recording
from batchfit.core.records import Phase
from batchfit.core.units import MIB, format_bytes
from batchfit.report import messages

_WORTH_MENTIONING_BYTES = 128 * MIB


def growth_warning(recording: Recording, budget: int | None) -> str:
    if not (growth := recording.growth_bytes()):
        return ""
    when = "in the end"
    if budget and (tensor_peak := max(recording.phase_bytes.values(), default=None)):
        when = f"at about step {len(recording.steps) + max(0, budget - tensor_peak) // growth + 1:,}"
    return (
        f"Memory grows by {format_bytes(growth)} with every step, and would run out {when}. "
        "Something keeps tensors from each step: store loss.item() or tensor.detach().cpu() instead."
    )


def findings(recording: Recording, budget: int | None, device_name: str) -> Iterator[str]:
    peak, phases, steps = recording.peak_bytes, recording.phase_bytes, recording.steps
    tensor_peak = max(phases.values(), default=None)
    later = steps[len(steps) // 2 :]
    if len(steps) > 4 and later[-1].compilations > later[0].compilations:
        yield (
            f"torch.compile keeps recompiling: {later[-1].compilations - later[0].compilations} new graph(s) in the "
            f"last {len(later) - 1} of {len(steps)} steps. Past its recompile limit the run falls back to eager "
            "mode, which needs more memory. TORCH_LOGS=recompiles shows what changes."
        )
    if budget is None:
        yield f"{device_name} reports no memory figures, so the margin could not be applied."
    if not (budget and peak and tensor_peak):
        return
    if peak - tensor_peak > max(0.25 * peak, _WORTH_MENTIONING_BYTES) and peak > 0.8 * budget:
        yield (
            f"Reserved memory ({format_bytes(peak)}) far exceeds allocated memory ({format_bytes(tensor_peak)}): the "
            f"cache is fragmented. {messages.LESS_FRAGMENTATION}"
        )
    others = max((used for phase, used in phases.items() if phase != Phase.OPTIMIZER), default=0)
    if (extra := phases.get(Phase.OPTIMIZER, 0) - others) > 0.05 * budget:
        yield (
            f"The optimizer's temporaries set the peak, {format_bytes(extra)} above the rest of the step, at any batch "
            "size. fused=True or foreach=False needs less."
        )


def lean_loop_findings(recording: Recording, budget: int, accumulates: bool, inferred_step: bool) -> Iterator[str]:
    """Where a less frugal loop than the one sized would not fit."""
    phases, gradients = recording.phase_bytes, recording.memory.gradients_bytes
    if inferred_step and max(phases.values(), default=0) + recording.output_bytes > budget:
        yield (
            f"The model's output takes {format_bytes(recording.output_bytes)}, more than the margin leaves. Keep only "
            "the loss (loss = model(...).loss, or del the output before backward), or pass your own step."
        )
    if not accumulates and phases.get(Phase.FORWARD, 0) + gradients > budget:
        yield (
            f"Call zero_grad() before the forward pass: after it, the last step's gradients "
            f"({format_bytes(gradients)}) would not fit beside the activations."
        )


def memory_taken(device_name: str, by_caller: int, by_others: int) -> str | None:
    holders = {
        "this process (tensors that an earlier run or cell left alive)": by_caller,
        "another process and the driver's contexts": by_others,
    }
    taken = ", and ".join(f"{format_bytes(count)} by {holder}" for holder, count in holders.items() if count)
    return f"Memory on {device_name} was already taken before the first trial: {taken}." if taken else None
