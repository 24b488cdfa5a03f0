"""What is said about following a workload's whole run."""

from collections.abc import Sequence

from batchfit.report import messages

# Why short trials cannot stand for the run
COUNTS_STEPS = "its code counts steps, or keeps something from each"
SCHEDULES_NUMBER = "its code moves a number with each step"
DRAWS = "its steps draw random numbers on the host"
READS_A_DRAW = "a step reads a random draw at {place}"
WAITING_BRANCH = "the branch at {place} rests on something that varies, and has not been taken"
TRIMS = "a step cuts a tensor to a length that it reads, at {place}"
COUNTS_PASSES = "its data remembers earlier passes"
READS_CLOCK = "{function} reads {name}"
LATE_HOOK = "{function} runs between or after the steps"
FOREIGN_CALLBACK = "the callback {name} may act late"
RELOADS = "it reloads its loaders"

RUNNING_ON = "going through {steps:,} steps, since the run may change as it goes"

# Why it is not followed, and how to have it followed
_SIZE_THE_SCRIPT = "size the script itself, with batchfit find -- python train.py --batch-size {batch_size}"
IN_THIS_PROCESS = (
    "following it takes another process. Later work may need more memory: let the search use workers "
    '(isolation="process" names what cannot be sent to them)'
)
NO_RANKS_HERE = f"several ranks are followed only on Linux. Later work may need more memory: {_SIZE_THE_SCRIPT}"
ENDLESS_GROWTH = (
    "Memory grows from step to step, and the run's length is not known, so its end was not seen. To see it, "
    f"{_SIZE_THE_SCRIPT}."
)

_OF_SCAN = "The scan of"
_GO_FURTHER = "To go further, size the script itself: batchfit find --time-budget SECONDS -- python train.py ..."


def following_failed(error: str) -> str:
    return f"following it failed ({error}). Later work may need more memory: {_SIZE_THE_SCRIPT}"


def not_followed(reason: str, obstacle: str, steps: int) -> str:
    return (
        f"The run may change as it goes, since {reason}. Only its first {steps:,} steps were sized, because {obstacle}."
    )


def joined_gaps(short: Sequence[str], whole: Sequence[str]) -> list[str]:
    """Both searches scan the data, under different names. A scan that fell short is told once, by the first."""
    has_scan = any(gap.startswith(_OF_SCAN) for gap in short)
    return [gap for gap in whole if gap in short or not (has_scan and gap.startswith(_OF_SCAN))]


def joined_warnings(warnings: Sequence[str]) -> list[str]:
    """Of both searches, with advice that fits these entry points."""
    return list(dict.fromkeys(warning.replace(messages.GO_FURTHER, _GO_FURTHER) for warning in warnings))
