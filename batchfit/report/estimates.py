"""What is said about an estimate for a GPU that is not there."""

from collections.abc import Iterable
from enum import Enum


class Read(Enum):
    """The ways in which code reads values, each with what the trace assumed."""

    BRANCH = "branches on a computed value. Both ways were traced, and the heavier one that runs was sized"
    DATA_BRANCH = "branches on the data. Both ways were traced, and the heavier one that runs was sized"
    MASK = "selects by computed values. All elements were taken as selected, which is the most that it can need"
    DATA_MASK = "selects by the data's values. All elements were taken as selected, which is the most that it can need"
    COUNT = "reads a count. It was traced as none and as all, and the heavier one that runs was sized"
    BINS = "counts computed values. They were taken to lie below minlength"
    LOGGED = "reads a computed number. It got a stand-in, which was not used as a size"
    NUMBER = "reads a computed number. Two stand-ins gave the same allocations, so memory was taken not to follow it"
    DATA = "reads the data. It got the values of the batches that were traced, and other batches may need more"


IN_PYTORCH = "PyTorch's own code"
OUT_OF_MEMORY = "The traced GPU is out of memory: {} was asked for, with {} of {} allocated."
ATTENTION_LIMIT = "Efficient attention cannot produce valid seed and offset outputs above a batch size of 65535."

# Bad input
_OR_AMOUNT = 'Or give its memory, as in "24GiB".'
NOT_A_GPU = 'gpu must be a name such as "A100-80GB", or an amount of memory such as "24GiB", not {given!r}.'
UNKNOWN_GPU = "gpu={given!r} is not a GPU that batchfit knows. The nearest are {names}. " + _OR_AMOUNT
AMBIGUOUS_GPU = "gpu={given!r} is ambiguous: it could be any of {names}."
NO_ROOM = "gpu={given!r} leaves no room beside a context of {context}. For a small budget, use memory_limit."
NOTHING_TO_SHARD = 'sharding="fsdp" needs several ranks: pass world_size.'

# What was assumed
SHARDED = "sharding: fully_shard on each of {blocks} repeated block(s), and on the whole model"

# Why there is no estimate
NO_BOUND = "no bound on its memory: {place} {reason}."
ENDLESS_LOOP = "loops until a computed value changes, and a trace cannot tell how often"
NUMBER_AS_SIZE = "reads a computed number that is then used as a size or an index"
NUMBER_MATTERS = "reads a computed number, and what runs afterwards depends on it"
SHAPE_FROM_VALUES = "calls {operator}, whose result has a shape that depends on computed values"
NO_SHAPE_RULE = "calls {operator}, which has no meta kernel to give the shapes of its results"
SPARSE = "makes a sparse tensor, whose size depends on its values"
NO_BOUND_REMEDY = (
    "An estimate has shapes and no values. Give that line a fixed size, or run find_batch_size on the GPU."
)
MAY_BE_THE_TRACE = "If this code runs on a GPU, the cause is that an estimate traces it on tensors without values."

# Warnings
COMPILED = "torch.compile was left out of the trace. Compiled code mostly needs less memory, but it can need more."
RECURRENT = "Recurrent layers were traced step by step. cuDNN's fused ones keep other buffers, so raise margin."


def describe_reads(sites: Iterable[tuple[Read, str]]) -> list[str]:
    return list(dict.fromkeys(f"{place} {read.value}." for read, place in sites))
