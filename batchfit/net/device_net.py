"""One device's reserve: notice that it was used, and bring the run back to the device."""

import math
import time
from dataclasses import dataclass

import torch

from batchfit._compat import cuda_pools
from batchfit.net import cache
from batchfit.net.history import History, Traced
from batchfit.net.long_lived import bring_home, unpin_segments
from batchfit.net.reserve import UNUSED, HostReserve, Use

_LOOKS_APART = 1000  # times what a look at the small segments takes
MOST_NEEDLESS_SHARE = 0.01  # of the steps


@dataclass(frozen=True)
class Overflow:
    host_bytes: int  # at least
    needed_bytes: int  # the tensors' peak, on the device and in the reserve
    capacity_bytes: int  # what the device has for tensors
    place: str = ""

    @property
    def is_needless(self) -> bool:
        """The tensors would have fitted, and only the cache was in their way."""
        return self.needed_bytes <= self.capacity_bytes


class DeviceNet:
    def __init__(self, index: int, reserve_bytes: int, history: History) -> None:
        self.index = index
        self.reserve = HostReserve(index, reserve_bytes)
        self._history = history
        self._small_look_at = 0.0
        self._live: frozenset[tuple[int, int]] = frozenset()  # at the last look
        self._live_since: dict[tuple[int, int], int] = {}  # the step, by block
        self._next_move_step = self._moves = 0
        self._temporaries: list[int] = []  # of the step that last overflowed
        self._flushes = cuda_pools.statistics(index)["num_sync_all_streams"]
        self._needless_steps: set[int] = set()
        self._segments: list[int] = []  # that heavy steps have wanted
        self._step_bytes = 0  # and what they took, beyond what stays
        self._flushes_until = 0  # a step
        self._room_to_keep = 0  # within steps, once flushes between them have not been enough

    @property
    def is_quiet(self) -> bool:
        return not self._live and not self._flushes_until

    @property
    def flushes_ahead(self) -> bool:
        return bool(self._flushes_until)

    @property
    def flushes_within_steps(self) -> bool:
        return self.flushes_ahead and bool(self._room_to_keep)

    def flush_within_step(self) -> None:
        cache.flush_if_short(self.index, self._room_to_keep)

    def look(self, step: int, now: float) -> Overflow | None:
        """Between passes. Says what the run has had in the reserve since the last look."""
        use = self._use(now)
        overflow = self._overflow(use, step) if use.is_touched else None
        self._live = use.live
        if overflow:
            self._return_to_device(overflow, step)
        elif self._flushes_until:
            self._flush_ahead(step)
        if use.is_touched:
            self._history.keep()
            self._flushes = cuda_pools.statistics(self.index)["num_sync_all_streams"]
        return overflow

    def close(self) -> None:
        if (self.reserve.small.use() | self.reserve.large.use()).live:
            bring_home(self.index, self.reserve.addresses)
        self.reserve.release()

    def _capacity_bytes(self) -> int:
        reserved = cuda_pools.statistics(self.index)["reserved_bytes"]["all"]["current"]  # without the reserve
        return int(reserved + torch.cuda.mem_get_info(self.index)[0])

    def _use(self, now: float) -> Use:
        use = self.reserve.large.use()
        if use is UNUSED and not self._live and now < self._small_look_at:
            return use
        started = time.monotonic()
        use |= self.reserve.small.use()  # hundreds of segments, so it is looked at less often
        self._small_look_at = now + _LOOKS_APART * (time.monotonic() - started)
        return use

    def _overflow(self, use: Use, step: int) -> Overflow | None:
        """None if the reserve has only held cuDNN's scratch, or what the last step left for this one to free."""
        # After its scratch, which can be all of the reserve, cudnn.benchmark flushes the cache.
        flushes = cuda_pools.statistics(self.index)["num_sync_all_streams"]
        has_tuned = torch.backends.cudnn.benchmark and flushes > self._flushes
        traced = self._history.read(self.index, self.reserve.addresses, has_tuned)
        self._live_since = {block: self._live_since.get(block, step) for block in use.live}
        has_stayed = any(step > since + 1 for since in self._live_since.values())
        if traced is None or not (traced.requests or self._live or has_tuned):  # the entries may not reach back
            traced = None if has_tuned else self._without_history(use)
        if traced is None or not (traced.requests or has_stayed):
            return None
        self._temporaries = traced.temporaries
        host_bytes = max(sum(traced.requests), sum(count for _, count in use.live))
        return Overflow(host_bytes, traced.tensor_peak_bytes, self._capacity_bytes(), traced.place)

    def _without_history(self, use: Use) -> Traced:
        figures = cuda_pools.statistics(self.index)
        peak = figures["requested_bytes"]["all"]["peak"]
        beyond_cache = peak - figures["reserved_bytes"]["all"]["current"]
        requests = [use.last_request_bytes] * max(1, math.ceil(beyond_cache / use.last_request_bytes))
        return Traced(requests, [*requests, *cache.idle_segments(self.index)], "", peak)

    def _return_to_device(self, overflow: Overflow, step: int) -> None:
        if not overflow.is_needless:
            torch.cuda.empty_cache()  # or the spike's segments could be in the way of ordinary steps
            return
        is_pinned = self.flushes_ahead and bool(cache.pinned_segments(self.index))  # and so flushing has not helped
        if (self._live or is_pinned) and step >= self._next_move_step:
            if is_pinned:
                unpin_segments(self.index)
            if self._live:
                bring_home(self.index, self.reserve.addresses)
            self._moves += 1
            self._next_move_step = step + 2**self._moves - 1  # it walks through every object, and may find none
        if self.flushes_ahead:
            self._room_to_keep = max(self._room_to_keep, overflow.host_bytes)
        self._needless_steps.add(step)
        if not self._flushes_until:
            self._segments = self._temporaries
            self._step_bytes = overflow.needed_bytes - torch.cuda.memory_allocated(self.index)
        count = len(self._needless_steps)
        if count + 1 > MOST_NEEDLESS_SHARE * step:
            self._flushes_until = math.ceil((count + 1) / MOST_NEEDLESS_SHARE)
            torch.cuda.empty_cache()
        else:
            cache.rebuild(self.index, self._segments, self._step_bytes)

    def _flush_ahead(self, step: int) -> None:
        """No one cache serves all of this run's steps. So each begins with none, until another overflow is rare."""
        if step < self._flushes_until:
            torch.cuda.empty_cache()
        else:
            self._flushes_until = 0
            cache.rebuild(self.index, self._segments, self._step_bytes)
