"""What is said about a whole program."""

import os
from collections.abc import Iterator, Sequence

from batchfit.core.records import Coverage, Plan, Protection, Trial
from batchfit.core.units import format_bytes
from batchfit.report.messages import GO_FURTHER
from batchfit.report.text import first_line, listed_places, printable

ENDED_WITHOUT = "The program ended without"
NOT_REMEMBERED = "the answer could not be remembered ({reason}), so the next start will search again"
REMEMBERED = "batch size {size}, remembered from an earlier search (--search-again makes a new one)"
NO_EVALUATION = "No evaluation was seen to follow {eval_batch_size}, so it has the training size."


def no_placeholder(likely: Sequence[str]) -> str:
    lack = "The command has no {batch_size}, so no trial could change the size."
    if likely:
        return "\n  ".join(
            [f"{lack} Its files suggest these. A flag goes in the command, and --set before --:", *likely]
        )
    return (
        f"{lack} Put it where the program takes its size, as in: python train.py --batch-size {{batch_size}}. For a "
        "size in a file, pass --set FILE:KEY."
    )


def several_machines(count: int) -> str:
    return (
        f"The job spans {count} machines, and its trials would wait for the others. Give the command for one machine, "
        "and the whole job's ranks with --world-size, as in: batchfit find --world-size 16 -- torchrun "
        "--nproc-per-node 8 train.py --batch-size {batch_size}"
    )


def room_for_ranks(world_size: int, buffer_bytes: int) -> str:
    return f"buffers of {world_size} ranks: {format_bytes(buffer_bytes)}, which trials left free"


def only_multiples(multiple: int, refused: Trial) -> str:
    return (
        f"Only multiples of {multiple} were tried, since the program refused {refused.batch_size}: "
        f"{printable(first_line(refused.message))}"
    )


def written(files: Sequence[str]) -> str:
    return f"the answer is in {', '.join(printable(os.path.relpath(file)) for file in files)}"


def cannot_load(how: str) -> str:
    return (
        f"The program's Python is started with {how}, so batchfit could neither watch it nor protect your files. It is "
        "loaded through PYTHONPATH: leave out -I, -E and -S, and extend the path as in PYTHONPATH=.:$PYTHONPATH."
    )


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


def gaps(coverage: Coverage, stopped_at: str) -> Iterator[str]:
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


def in_second_start(sentence: str) -> str:
    return f"When started again from its checkpoint: {sentence}"


def second_start_failed(message: str) -> str:
    return f"it failed ({printable(first_line(message)).rstrip('.')})"


def checkpoint_not_copied(error: str) -> str:
    return f"its checkpoint could not be copied ({printable(error)}); TMPDIR may need more room"


def second_start_not_sized(obstacle: str) -> str:
    return (
        f"The program reads what it saves, and its second start was not sized, because {obstacle}. A resumed run may "
        "need more memory. To size it, search again once a real checkpoint is in place, with --search-again for run."
    )


def about_command(script: str | None, level: Protection | None, plan: Plan, takes_accumulation: bool) -> Iterator[str]:
    if script and level is Protection.PYTHON:
        yield f"The commands of {printable(script)} really ran in every trial, its writes and removals too."
    if plan.accumulation_steps > 1 and not takes_accumulation:
        yield accumulation_not_taken(plan)


def accumulation_not_taken(plan: Plan) -> str:
    return (
        f"The plan needs {plan.accumulation_steps} accumulation steps, but the command has no {{accumulation_steps}}, "
        f"so the program's effective batch would be {plan.micro_batch_size * plan.world_size}. Add it to the command."
    )


def room_for_gradients(count: int) -> str:
    return f"room for accumulation: {format_bytes(count)}, for the gradients that it keeps"


def changes_nothing(first_size: int, size: int) -> str:
    return (
        f"The batch size changes nothing: at {first_size} and at {size}, the program ran the same shapes in the same "
        "memory. Check that {batch_size} fills the argument that it really uses."
    )
