"""The error to raise when a search cannot give a size."""

from collections.abc import Sequence

from batchfit.core.errors import BatchFitError, DoesNotFitError, InputError, WorkloadError
from batchfit.core.records import MemoryUse, Outcome, Trial
from batchfit.core.requests import Failure, TrialReply
from batchfit.core.units import format_bytes
from batchfit.report import messages
from batchfit.report.text import describe_memory, first_line

ASK_FOR_ADVICE = (
    "batchfit.advise(model, data), or batchfit advise, tries changes to the run, and gives the size of each."
)


def error_for(failure: Failure, trials: Sequence[Trial]) -> BatchFitError:
    """For a failure that ends the search at once: in the user's code, or before any trial."""
    if failure.bad_input:
        return InputError(failure.message, trials)
    if failure.outcome in (Outcome.OUT_OF_MEMORY, Outcome.HOST_OUT_OF_MEMORY):
        return DoesNotFitError(
            f"Memory ran out before any batch ran: {first_line(failure.message)} Either another process holds "
            "the memory, or the workload's own tensors do not fit at any batch size.",
            trials,
        )
    where = f"At batch size {trials[-1].batch_size}" if trials else "Before the first trial"
    message = f"{where}, the workload failed with {failure.message}"
    return WorkloadError(f"{message}\n{failure.remedy}" if failure.remedy else message, trials, failure.traceback)


def nothing_fits(replies: Sequence[TrialReply], device_name: str, margin: float) -> BatchFitError:
    trials = [reply.trial for reply in replies]
    failed = [reply for reply in replies if reply.failure and reply.trial.outcome is not Outcome.TOO_SMALL]
    if not failed:
        last = trials[-1]
        kind = InputError if last.available_size is not None else WorkloadError
        return kind(f"No allowed batch size runs. At {last.batch_size}, {last.message}", trials)
    reply = min(reversed(failed), key=lambda reply: reply.trial.batch_size)
    trial = reply.trial
    failure = reply.failure
    assert failure is not None
    if failure.ambiguous or trial.outcome not in (Outcome.OUT_OF_MEMORY, Outcome.HOST_OUT_OF_MEMORY):
        message = f"Even batch size {trial.batch_size} fails, so the size is not the cause. {failure.message}"
        return WorkloadError(message, trials, failure.traceback)
    if trial.outcome is Outcome.HOST_OUT_OF_MEMORY:
        message = f"Batch size {trial.batch_size} runs out of host memory: {first_line(failure.message)}"
        return DoesNotFitError(f"{message} {messages.LESS_HOST_MEMORY}", trials)

    if message := _by_loader_of_its_own(failed):
        return DoesNotFitError(message, trials)
    memory = next((r.memory for r in (reply, *replies) if r.memory and r.memory.weights_bytes), reply.memory)
    sentences = [f"Batch size {trial.batch_size} does not fit in {format_bytes(trial.cap_bytes)} on {device_name}"]
    sentences[0] += f": {describe_memory(memory)}." if memory and describe_memory(memory) else "."
    if reply.memory_taken:
        sentences = [reply.memory_taken, *sentences, "Free that memory before changing the model or its settings."]
        if failure.remedy:  # it names a cause that more memory may not cure
            sentences.append(failure.remedy)
    else:
        sentences += [failure.remedy or _remedy(trial, memory or MemoryUse(), trials, margin), ASK_FOR_ADVICE]
    return DoesNotFitError(" ".join(sentences), trials)


def _by_loader_of_its_own(failed: Sequence[TrialReply]) -> str:
    """If every size ran out on one loader's batch, and that was larger than any of them."""
    loaders = {reply.failure.loader for reply in failed if reply.failure}
    loader = loaders.pop()
    sizes = {max(reply.trial.batch_size, reply.trial.eval_batch_size or 0) for reply in failed}
    if loaders or loader is None or loader.batch_size <= (max(sizes) if len(sizes) > 1 else 2 * max(sizes)):
        return ""
    failure = failed[-1].failure
    where = f" at {failure.place}" if failure and failure.place else ""
    return (
        f"Memory ran out{where} on a batch of {loader.batch_size}, from the loader of {loader.where}. That loader "
        "follows no placeholder, so no batch size helps. Lower its size, or give it {eval_batch_size}."
    )


def _remedy(trial: Trial, memory: MemoryUse, trials: Sequence[Trial], margin: float) -> str:
    cap = trial.cap_bytes or 0
    if any(other.fits and other.batch_size >= trial.batch_size for other in trials):
        return f"It fits only without the margin; try one below {margin:g}."
    if (memory.runtime_bytes or 0) > 0.9 * cap:
        return "The process needs that much before it builds the model; raise memory_limit."
    fixed = memory.weights_bytes + memory.gradients_bytes + (memory.optimizer_bytes or 0) + (memory.runtime_bytes or 0)
    if fixed + memory.gradients_bytes > 0.9 * cap:  # optimizers make temporaries as large as the gradients
        return "No batch size can help; try bf16, a fused or 8-bit optimizer, freezing layers, or FSDP."
    smaller = "a lower min_size or multiple_of, " if trial.batch_size > 2 else ""
    return f"Activations take the rest; try {smaller}gradient checkpointing, bf16-mixed or smaller samples."
