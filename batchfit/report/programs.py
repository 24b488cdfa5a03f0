"""What is said about a whole program."""

from collections.abc import Iterator, Sequence

from batchfit.core.records import Coverage, Plan, Protection
from batchfit.report.messages import GO_FURTHER
from batchfit.report.text import first_line, listed_places, printable

# Bad input
NO_COMMAND = "The command is empty. Give one such as: python train.py --batch-size {batch_size}"
NO_PLACEHOLDER = (
    "The command has no {batch_size}, so no trial could change the size. Put it where the program takes its size, "
    "as in: python train.py --batch-size {batch_size}"
)
NOT_A_PROGRAM = (
    "program must be a list of words or a function of batch_size, not {program!r}. It is never passed through a "
    "shell; shlex.split turns a string into words."
)
WRONG_SIGNATURE = "The function must take batch_size, and need nothing else but accumulation_steps: {error}."
FUNCTION_NOT_SENT = "The function cannot be sent to another process ({error}). Create that object inside it."
SHELL_SCRIPT = (
    "{script} runs commands of its own, which every trial would repeat. batchfit cannot hold back their uploads, nor "
    "on every system their writes. Give its Python command instead, or pass --repeat-script (repeat_script=True) if "
    "repeating them does no harm."
)
CANNOT_LOAD = (
    "The program's Python {cause}, so batchfit could neither watch it nor protect your files. It is loaded through "
    "PYTHONPATH: leave out -I, -E and -S, and extend the path as in PYTHONPATH=.:$PYTHONPATH."
)
PATH_REPLACED = "is started with PYTHONPATH replaced"
NO_TORCH = "The command ended without importing torch, so there is nothing to size."
NO_STEPS = "The program ended without running a model or a backward pass, so there is nothing to size."
SIZE_IGNORED = (
    "The batch size changes nothing: at {} and at {}, the program ran the same shapes in the same memory. Check that "
    "{{batch_size}} fills the argument that it really uses."
)
ACCUMULATION_NOT_TAKEN = (
    "The plan needs {steps} accumulation steps, but the command has no {{accumulation_steps}}, so the program's "
    "effective batch would be {effective}. Add it to the command."
)

# Why a trial failed
PILE_LEAVES_NO_ROOM = (
    "What piles up would take {peak} in the real run, which leaves room for no batch size. Tensors are kept from "
    "every batch of {loop}. Move them off the device, with .detach().cpu() or .item(), or a metric's "
    "compute_on_cpu=True."
)

# Warnings
NOT_REMEMBERED = "the answer could not be remembered ({reason}), so the next run will search again"
REMEMBERED = "batch size {size}, remembered from an earlier search (--search-again makes a new one)"


def command_not_found(word: str, exists: bool) -> str:
    if exists:
        return f"{word} is not executable here. Start it with its interpreter, as in: python {word}"
    hint = " It is not passed through a shell, so give each word on its own." if " " in word or "=" in word else ""
    return f"The command {word!r} was not found.{hint}"


def with_output(message: str, output: str) -> str:
    lines = output.strip().splitlines()[-10:]
    return "\n".join([f"{message} It printed:", *map(printable, lines)]) if lines else message


def exit_status(code: object, output: str) -> str:
    errors = [line for line in output.splitlines() if "Error" in line or "error:" in line]
    return f"exit status {code}" + (f": {printable(first_line(errors[-1]))}" if errors else ".")


def gaps(coverage: Coverage, unproved: Sequence[str], stopped_at: str) -> Iterator[str]:
    if stopped_at:
        yield (
            f"The validation ended at {stopped_at}, which needs a write that was held back. The code after it could "
            "use the device, and was not seen. To go on, name its folder or host in allow_writes (--allow-writes)."
        )
    elif not coverage.reached_end:
        yield (
            f"The validation was cut short after {coverage.steps:,} steps, so the rest of the run was not seen, and "
            f"may need more memory. {GO_FURTHER}"
        )
    if coverage.unreached:
        yield (
            f"These lines run a model or make tensors, and were never reached: {listed_places(coverage.unreached)}. "
            "If the real run reaches them, the size may not survive."
        )
    if unproved:
        yield (
            f"The heaviest work at {listed_places(unproved)} was seen only with small batches. "
            "The size may not survive it."
        )


def about_command(script: str | None, level: Protection | None, plan: Plan, takes_accumulation: bool) -> Iterator[str]:
    if script and level is Protection.PYTHON:
        yield f"The commands of {printable(script)} really ran in every trial, its writes and removals too."
    if plan.accumulation_steps > 1 and not takes_accumulation:
        yield accumulation_not_taken(plan)


def accumulation_not_taken(plan: Plan) -> str:
    return ACCUMULATION_NOT_TAKEN.format(
        steps=plan.accumulation_steps, effective=plan.micro_batch_size * plan.world_size
    )
