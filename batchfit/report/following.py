"""What is said about following a workload's whole run."""

from collections.abc import Sequence

from batchfit.report import messages

# Why short trials cannot stand for the run
COUNTS_STEPS = "its code counts steps, or keeps something from each"
SCHEDULES_NUMBER = "its code moves a number with each step"
DRAWS = "its steps draw random numbers on the host"
READS_A_DRAW = "a step reads a random draw at {place}"
WAITING_BRANCH = "the branch at {place} rests on something that varies, and has not been taken"
COUNTS_PASSES = "its data remembers earlier passes"
READS_CLOCK = "{function} reads {name}"
LATE_HOOK = "{function} runs between or after the steps"
FOREIGN_CALLBACK = "the callback {name} may act late"
RELOADS = "it reloads its loaders"

_GO_FURTHER = "To go further, size the script itself: batchfit find --time-budget SECONDS -- python train.py ..."


def joined_warnings(warnings: Sequence[str]) -> list[str]:
    """Of both searches, with advice that fits these entry points."""
    return list(dict.fromkeys(warning.replace(messages.GO_FURTHER, _GO_FURTHER) for warning in warnings))
