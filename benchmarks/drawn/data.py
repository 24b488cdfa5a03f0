"""The ways in which a script gets its batches. A batch is a matrix of token ids, on the host."""

from dataclasses import dataclass

_WINDOWS = """
$corpus = torch.randint(VOCABULARY, ($count + $length - 1,))
$samples = $corpus.unfold(0, $length, 1)
"""
# Its generator has its own seed, since a user's data is the same at every start.
_TEXTS = """
generator = torch.Generator().manual_seed($data_seed)
$corpus = torch.randint(VOCABULARY, ($count + $longest,), generator=generator)
lengths = torch.randint($shortest, $length, ($count,), generator=generator)
lengths[torch.randint($count, ($long_count,), generator=generator)] = $longest
$samples = [$corpus[offset : offset + length] for offset, length in enumerate(lengths.tolist())]


def $collate(rows):
    return pad_sequence(rows, batch_first=True)
"""
_STREAM = """
class Stream(IterableDataset):
    def __iter__(self):
        for row in $samples:
            if len(row) > 2:
                yield row
"""
_GENERATOR = """
def make_batches(rows, size):
    order = torch.randperm(len(rows)).tolist()
    for first in range(0, len(order), size):
        yield $collate([rows[index] for index in order[first : first + size]])
"""
_CROPS = """
def get_batch():
    return $samples[torch.randint(len($samples), ($size,))]
"""
_FOREVER = """
def forever():
    while True:
        yield from $source


$iterator = forever()
"""
_RESTARTING = """
try:
    $batch = next($iterator)
except StopIteration:
    $iterator = iter($source)
    $batch = next($iterator)
"""
_LOADERS = {
    "fixed loader": "$loader = DataLoader(TensorDataset($samples), batch_size=$size, shuffle=True)",
    "padded loader": "$loader = DataLoader($samples, batch_size=$size, shuffle=True, collate_fn=$collate)",
    "stream": "$loader = DataLoader(Stream(), batch_size=$size, collate_fn=$collate)",
    "weighted sampler": """
        sampler = WeightedRandomSampler(lengths.float().sqrt(), len($samples), replacement=True)
        $loader = DataLoader($samples, batch_size=$size, sampler=sampler, collate_fn=$collate)
    """,
    "sorted sampler": """
        longest_first = lengths.argsort(descending=True).tolist()
        sampler = list(BatchSampler(longest_first, $size, drop_last=False))[::-1]
        $loader = DataLoader($samples, batch_sampler=sampler, collate_fn=$collate)
    """,
}
LOADERS = tuple(_LOADERS)
WITH_EPOCHS = (*LOADERS, "slices", "generator")
KINDS = (*WITH_EPOCHS, "random crops")


@dataclass
class Data:
    lengths_vary: bool
    seconds_per_sample: float
    pieces: dict


def draw_data(kind, rng):
    lengths_vary = kind not in ("fixed loader", "random crops")
    pieces = {
        "dataset": _TEXTS if lengths_vary else _WINDOWS,
        "stream_class": _STREAM if kind == "stream" else "",
        "batching": _LOADERS.get(kind, ""),
        "source": "$loader",
        "unpacked": "$batch[0]" if kind == "fixed loader" else "$batch",
        # An epoch's loop is `for $each:`, and its body begins with `cut`.
        "each": "$batch in $source",
        "cut": "",
        # A loop over steps runs `open_iterator` once, and `fetch` for each batch.
        "open_iterator": _FOREVER,
        "fetch": "$batch = next($iterator)",
        "data_seed": rng.randrange(1000),
        "long_count": rng.choice([3, 5, 10, 30] if kind == "weighted sampler" else [1, 2, 5, 20]),
    }
    if rng.random() < 0.5:
        pieces |= {"open_iterator": "$iterator = iter($source)", "fetch": _RESTARTING}
    if kind == "generator":
        pieces |= {"batching": _GENERATOR, "source": "make_batches($samples, $size)"}
    if kind == "slices":
        pieces |= {
            "each": "first in range(0, len($samples), $size)",
            "cut": "$batch = $collate($samples[first : first + $size])",
            "open_iterator": "",
            "fetch": "first = $batch_number * $size % len($samples)\n$cut",
        }
    if kind == "random crops":
        pieces |= {"batching": _CROPS, "open_iterator": "", "fetch": "$batch = get_batch()"}
    return Data(lengths_vary, 0.5e-6 if kind == "random crops" else 5e-6, pieces)
