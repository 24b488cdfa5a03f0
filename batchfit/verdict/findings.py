"""What a validation's recording says about the real run."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from batchfit.core.heap import HeapGrowth
from batchfit.core.records import Outcome, Phase
from batchfit.core.requests import Failure
from batchfit.core.units import MIB, format_bytes
from batchfit.recording import trends
from batchfit.recording.recording import Recording
from batchfit.report import messages
from batchfit.verdict.projection import LARGE_SHARE, Projection

_WASTED_SHARE, _WASTED_BYTES = 0.25, 128 * MIB  # a sound cache wastes less than one of these
_LARGE_GROWTH = 0.02  # of the cap
_KEEPS_TENSORS = "Something keeps tensors from each step: store loss.item() or tensor.detach().cpu() instead."
_NEARLY_FULL = 0.8  # of the budget; below it, the waste limits nothing
_OPTIMIZER_SHARE, _HEAP_SHARE = 0.05, 0.1  # of the budget; a smaller gain is not worth a change to the run


def findings(recording: Recording, projection: Projection, growth: HeapGrowth | None) -> Iterator[str]:
    yield from _of_allocator(recording, projection)
    yield from _of_compilation(recording)
    yield from _of_piles(recording, projection)
    yield from _of_heap(recording, growth)
    if recording.device.budget_bytes is None:
        yield f"{recording.device.name} reports no memory figures, so the margin could not be applied."
    elif recording.phase_bytes:
        yield from _of_optimizer(projection, recording.device.budget_bytes)
        yield from _of_lean_loop(recording, projection, recording.device.budget_bytes)


def gaps(recording: Recording, projection: Projection) -> Iterator[str]:
    """What the real run does, and this validation neither ran nor computed."""
    if recording.earlier.lacked_time:
        yield f"The scout ran out of time before all the steps that the program may single out. {messages.GO_FURTHER}"
    for loop in recording.course.working_loops:
        if loop.draws_samples and loop.generators:
            yield (
                f"The steps at {loop.where} differ at random, and may draw from data whose longest sample cannot be "
                "chosen. Keep the samples in a list or a Dataset."
            )
        elif loop.reads_on_through and not loop.passes[0].is_whole:
            yield (
                f"The loop at {loop.where} reads on through {loop.reads_on_through}, and was cut, so what comes later "
                f"in it was not seen. A Dataset, or a generator of whole batches, is read ahead. {messages.GO_FURTHER}"
            )
        elif loop.hides_data and not loop.passes[0].is_whole:
            yield (
                f"The steps at {loop.where} differ, perhaps with data whose longest sample cannot be chosen, and not "
                f"all were run. {messages.GO_FURTHER}"
            )
        is_large = projection.missing_bytes.get(loop.where, 0) > LARGE_SHARE * (recording.device.budget_bytes or 0)
        if is_large and recording.must_build_whole_pile(loop) and not recording.device.is_host:
            yield (
                f"The loop at {loop.where} keeps memory from every step, beside steps that differ, "
                f"and there was no time to build all of that pile. Move it off the device. {messages.GO_FURTHER}"
            )
    for where, growth in projection.endless.items():
        yield _describe_growth(recording, projection, growth, f"every step of {where}, whose end was not seen")


def growth_warning(recording: Recording, projection: Projection) -> str:
    """Of growth that was neither followed to the run's end, nor projected there."""
    if recording.course.reached_end or recording.course.piles:
        return ""
    growth = trends.growth_bytes(recording)
    return _describe_growth(recording, projection, growth, "every step") if growth else ""


def blamed_on_growth(recording: Recording, failure: Failure) -> Failure:
    """A step that keeps much runs out within a few, too soon for a trend. Its first makes what is made once."""
    levels = [step.tensor_bytes for step in recording.steps]
    growth = min((after - before for before, after in itertools.pairwise(levels[-3:])), default=0)
    is_large = growth > _LARGE_GROWTH * (recording.device.cap_bytes or math.inf)
    if failure.outcome is not Outcome.OUT_OF_MEMORY or failure.remedy or not is_large:
        return failure
    return replace(failure, remedy=f"Memory grows by {format_bytes(growth)} with every step. {_KEEPS_TENSORS}")


def less_fragmentation(recording: Recording) -> str:
    varies = any(shapes.shapes_vary for shapes in recording.notes.shapes) or recording.course.records > 1
    return f"Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True{', or pad to fewer shapes' if varies else ''}."


def memory_taken(recording: Recording) -> str | None:
    device = recording.device
    holders = {
        "this process (tensors that an earlier run or cell left alive)": device.callers_bytes,
        "another process and the driver's contexts": device.others_bytes,
    }
    taken = ", and ".join(f"{format_bytes(count)} by {holder}" for holder, count in holders.items() if count)
    return f"Memory on {device.name} was already taken before the first trial: {taken}." if taken else None


def _describe_growth(recording: Recording, projection: Projection, growth: int, steps: str) -> str:
    when = "in the end"
    if recording.device.budget_bytes and projection.phase_bytes:
        room = max(0, recording.device.budget_bytes - projection.tensor_peak_bytes)
        when = f"at about step {len(recording.steps) + room // max(1, growth) + 1:,}"
    return f"Memory grows by {format_bytes(growth)} with {steps}, and would run out {when}. {_KEEPS_TENSORS}"


def _of_allocator(recording: Recording, projection: Projection) -> Iterator[str]:
    if recording.device.refusals:
        yield (
            "At this size the allocator refused a request and the run went on. cuDNN does that when a plan's workspace "
            "does not fit, and then keeps a slower plan, so a smaller size may train faster."
        )
    peak = projection.peak_bytes
    tensors = projection.tensor_peak_bytes
    budget = recording.device.budget_bytes
    if not (peak and tensors and budget):
        return
    if peak - tensors > max(_WASTED_SHARE * peak, _WASTED_BYTES) and peak > _NEARLY_FULL * budget:
        yield (
            f"Reserved memory ({format_bytes(peak)}) far exceeds allocated memory ({format_bytes(tensors)}): the "
            f"cache is fragmented. {less_fragmentation(recording)}"
        )


def _of_compilation(recording: Recording) -> Iterator[str]:
    """One late graph is no trend: an epoch's short last batch brings that."""
    later = [step.training_compilations for step in recording.steps[len(recording.steps) // 2 :]]
    if sum(after > before for before, after in itertools.pairwise(later)) > 1:
        yield (
            f"torch.compile keeps recompiling: {later[-1] - later[0]} new graph(s) in the last {len(later) - 1} of "
            f"{len(recording.steps)} steps. Past its recompile limit the run falls back to eager mode, which needs "
            "more memory. TORCH_LOGS=recompiles shows what changes."
        )


def _of_piles(recording: Recording, projection: Projection) -> Iterator[str]:
    for where, missing in projection.missing_bytes.items():
        if missing > LARGE_SHARE * (recording.device.budget_bytes or 0):
            yield (
                f"The loop at {where} keeps memory from every batch. The last {format_bytes(missing)} of that pile was "
                "computed from its growth, not run; if joining it takes more than in proportion, the size may not "
                "survive."
            )


def _of_heap(recording: Recording, growth: HeapGrowth | None) -> Iterator[str]:
    added = growth.bytes_at(growth.measured_size) if growth else 0
    if added > _HEAP_SHARE * (recording.device.budget_bytes or math.inf):
        yield (
            f"{format_bytes(added)} is left free, since glibc's heap can grow by that much in a long run. A larger "
            "size may fit if both the search and the run start with MALLOC_MMAP_THRESHOLD_=65536, which makes steps "
            "slower."
        )
    elif recording.heap.was_refused:
        yield (
            "/proc/self/mem could not be read, so no room was left for glibc's heap to grow in a long run. Start both "
            "the search and the run with MALLOC_MMAP_THRESHOLD_=65536."
        )


def _of_optimizer(projection: Projection, budget: int) -> Iterator[str]:
    phases = projection.phase_bytes.items()
    optimizer = max((used for phase, used in phases if phase.startswith(Phase.OPTIMIZER)), default=0)
    others = max((used for phase, used in phases if not phase.startswith(Phase.OPTIMIZER)), default=0)
    if optimizer - others > _OPTIMIZER_SHARE * budget:
        yield (
            f"The optimizer's temporaries set the peak, {format_bytes(optimizer - others)} above the rest of the step, "
            "at any batch size. fused=True or foreach=False needs less."
        )


def _of_lean_loop(recording: Recording, projection: Projection, budget: int) -> Iterator[str]:
    """Where a less frugal loop than the one sized would not fit."""
    if not recording.notes.lean_loop:
        return
    if recording.notes.inferred_step and projection.tensor_peak_bytes + recording.output_bytes > budget:
        yield (
            f"The model's output takes {format_bytes(recording.output_bytes)}, more than the margin leaves. Keep only "
            "the loss (loss = model(...).loss, or del the output before backward), or pass your own step."
        )
    gradients = recording.memory.gradients_bytes
    if recording.request.accumulation_steps == 1 and projection.phase_bytes.get(Phase.FORWARD, 0) + gradients > budget:
        yield (
            f"Call zero_grad() before the forward pass: after it, the last step's gradients "
            f"({format_bytes(gradients)}) would not fit beside the activations."
        )
