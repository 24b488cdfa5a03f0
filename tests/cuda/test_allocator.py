"""The pure-Python allocator against PyTorch's own."""

import math
import random
from dataclasses import replace

import pytest
import torch

from batchfit.devices.cuda_trace import DEFAULT_RULES
from batchfit.memory.allocator import CachingAllocator

MIB = 1 << 20
EDGES = (512, MIB, 2 * MIB, 10 * MIB, 20 * MIB, 32 * MIB)


def random_events(chance):
    """Sizes repeat, as in training, and lie on both sides of every threshold."""
    sizes = [int(2 ** chance.uniform(0, 27.5)) for _ in range(chance.choice((6, 30)))]
    sizes += [edge + chance.choice((-1, 0, 1)) for edge in chance.sample(EDGES, 3)]
    live, most = [], chance.choice((8, 40, 120))
    for block in range(600):
        while live and chance.random() < len(live) / most:
            yield live.pop(chance.randrange(len(live))), 0
        live.append(block)
        yield block, chance.choice(sizes)


def states_of_the_real_one(events, capacity):
    torch.cuda.set_per_process_memory_fraction((capacity + 4096) / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_accumulated_memory_stats()
    tensors, states, addresses = {}, [], {}
    for block, count in events:
        try:
            tensors[block] = torch.empty(count, dtype=torch.uint8, device="cuda") if count else None
        except torch.OutOfMemoryError:
            states.append("out of memory")
            break
        if count:
            addresses[block] = tensors[block].data_ptr()
        stats = torch.cuda.memory_stats_as_nested_dict()
        states.append((stats["reserved_bytes"]["all"]["current"], stats["num_alloc_retries"]))
    tensors.clear()
    torch.cuda.empty_cache()
    return states, addresses


class AtRealAddresses(CachingAllocator):
    """For a torch that breaks ties by address. The driver fills gaps, which no model can foresee."""

    address = 0

    def _address_for(self, length):
        return 2 * self.address  # so that no two segments touch


def states_of_the_model(allocator, events, addresses):
    states = []
    for event in events:
        allocator.address = addresses.get(event[0], 0)
        if not allocator.run([event]):
            return [*states, "out of memory"]
        states.append((allocator.reserved_bytes, allocator.retries))
    return states


def compare(seeds, max_split_mib):
    if max_split_mib:
        torch.cuda.memory._set_allocator_settings(f"max_split_size_mb:{max_split_mib}")
    rules = replace(DEFAULT_RULES, max_split_bytes=max_split_mib * MIB or math.inf)
    differing, endings, misguessed = [], set(), 0
    for seed in seeds:
        chance = random.Random(seed)
        events = list(random_events(chance))
        unlimited = CachingAllocator(1 << 40)
        unlimited.run(events)
        capacity = int(unlimited.peak_bytes * chance.uniform(0.8, 1.05)) // MIB * MIB
        real, addresses = states_of_the_real_one(events, capacity)
        guessed = exact = states_of_the_model(CachingAllocator(capacity, rules), events, addresses)
        if rules.prefers_newer_segments:
            exact = states_of_the_model(AtRealAddresses(capacity, rules), events, addresses)
        differing += [seed] * (real != exact)
        misguessed += real != guessed
        endings.add(real[-1] if real[-1] == "out of memory" else "flushed" if real[-1][1] else "calm")
    return differing, endings, misguessed


@pytest.mark.parametrize("max_split_mib", [0, 32])
def test_the_model_reserves_flushes_and_fails_as_the_real_allocator_does_after_every_event(gpu, max_split_mib):
    differing, endings, misguessed = gpu.run(8192, compare, range(100), max_split_mib)
    assert (differing, endings) == ([], {"out of memory", "flushed", "calm"})
    assert misguessed < 15  # the other order of ties misses a quarter
