"""What is said about following a workload's whole run."""

from collections.abc import Sequence

from batchfit.report import programs

# Why short trials cannot stand for the run
GROWS = "memory grows from step to step"
KEEPS_COUNT = "its code counts steps, or keeps something from each"
COUNTS_PASSES = "its data remembers earlier passes"
READS_CLOCK = "{function} reads {name}"
LATE_HOOK = "{function} runs between or after the steps"
FOREIGN_CALLBACK = "the callback {name} may act late"
RELOADS = "it reloads its loaders"
ENDS_EARLY = "it has fewer steps than a trial takes"

FOLLOWING = "following the whole run, since {reason}"
NOT_FOLLOWED = (
    "The run may change as it goes, since {reason}. Only its first steps were sized, because {obstacle}. Later work "
    "may need more memory: size the script itself, with batchfit find -- python train.py --batch-size {{batch_size}}"
)
SEVERAL_RANKS = "a run on several ranks is followed only as a program"
NO_PROCESS = "following it takes another process"
IT_FAILED = "following it failed ({error})"
_GO_FURTHER = "To go further, size the script itself: batchfit find --time-budget SECONDS -- python train.py ..."


def joined_warnings(warnings: Sequence[str]) -> list[str]:
    """Of both searches, with advice that fits these entry points."""
    return list(dict.fromkeys(warning.replace(programs.GO_FURTHER, _GO_FURTHER) for warning in warnings))
