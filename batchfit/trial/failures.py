"""Tell what a failure says about the batch size."""

import re
import signal
import subprocess
import traceback
from collections.abc import Iterator
from dataclasses import replace

from batchfit.core.errors import InputError
from batchfit.core.records import Outcome
from batchfit.core.requests import Failure
from batchfit.devices.kinds import kind_of
from batchfit.report import messages
from batchfit.trial import error_patterns


def classify(error: BaseException, device: object = None) -> Failure:
    """``device`` is the one that is being sized, if that is known."""
    chain = list(_chain(error))
    text = "\n".join(map(_summary, chain))
    base = Failure(
        Outcome.ERROR,
        str(error) if isinstance(error, InputError) else _summary(error),
        "".join([*traceback.format_exception(error), *map(_captured_output, chain)]),
        ruins_process=bool(re.search(error_patterns.RUINS_CONTEXT, text)),
        bad_input=isinstance(error, InputError),
    )
    for pattern, remedy in error_patterns.INCURABLE.items():
        if re.search(pattern, text):
            return replace(base, remedy=remedy)
    for link in chain:
        if outcome := _certain_outcome(link, device):
            return replace(base, outcome=outcome, message=_summary(link))
    if re.search(error_patterns.HOST_ALLOCATOR_PERHAPS, text):
        return replace(base, outcome=kind_of(device).host_allocator_failure, ambiguous=True, ruins_process=True)
    for pattern, outcome in error_patterns.AMBIGUOUS.items():
        if re.search(pattern, text):
            return replace(base, outcome=outcome, ambiguous=True, ruins_process=True)
    if "device-side assert" in text:
        # Nearly always an index out of range in the data, which larger batches merely reach sooner.
        return replace(base, remedy=messages.FIND_BAD_INDEX)
    return replace(base, symptom=bool(re.search(error_patterns.PEER_FAILED, text)))


def classify_death(exit_code: int, output: str, device: object = None) -> Failure:
    """A worker that ended without an answer. ``output`` is the end of what it printed."""
    message = f"The worker {_describe_exit(exit_code)}."
    died = Failure(Outcome.ERROR, message, output[-4000:], ambiguous=True, ruins_process=True)
    # XLA prints its error and aborts.
    if -exit_code == signal.SIGABRT and (outcome := _certain_outcome(RuntimeError(output), device)):
        return replace(died, outcome=outcome)
    if re.search(
        f"{error_patterns.HOST_ALLOCATOR}|{error_patterns.HOST_ALLOCATOR_PERHAPS}|MemoryError", output[-4000:]
    ):
        return replace(died, outcome=kind_of(device).host_allocator_failure)
    if -exit_code in (getattr(signal, "SIGKILL", None), getattr(signal, "SIGBUS", None)):
        return replace(died, outcome=Outcome.HOST_OUT_OF_MEMORY)
    return died


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"


def _certain_outcome(error: BaseException, device: object) -> Outcome | None:
    text = str(error)
    for pattern, outcome in error_patterns.CERTAIN.items():
        if re.search(pattern, text):
            return outcome
    if isinstance(error, MemoryError) or re.search(error_patterns.HOST_ALLOCATOR, text):
        return kind_of(device).host_allocator_failure
    if any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__):
        return Outcome.OUT_OF_MEMORY
    return None


def _captured_output(error: BaseException) -> str:
    """Of a program that failed, whose own words Python's message leaves out."""
    said = error.stderr if isinstance(error, subprocess.CalledProcessError) else None
    return said.decode(errors="replace") if isinstance(said, bytes) else said or ""


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error and all that it wraps. Dynamo keeps the cause in ``inner_exception``."""
    seen: set[int] = set()
    pending: list[object] = [error]
    while pending:
        link = pending.pop(0)
        if isinstance(link, BaseException) and id(link) not in seen:
            seen.add(id(link))
            yield link
            members = getattr(link, "exceptions", ())
            pending += [link.__cause__, getattr(link, "inner_exception", None), link.__context__]
            pending += members if isinstance(members, tuple) else ()
