"""CUDA, and ROCm, whose PyTorch build answers to the same API."""

import contextlib
from functools import cached_property

import torch

from batchfit._compat import cuda
from batchfit.core import host
from batchfit.core.allocator_variables import ALLOCATOR_VARIABLE
from batchfit.core.units import MIB
from batchfit.devices import cuda_driver, cudnn_rnn
from batchfit.devices.base import DeviceSpec, Peak
from batchfit.devices.caching import CachingDevice
from batchfit.devices.cuda_settings import without_garbage_collection
from batchfit.devices.cuda_trace import CudaTrace
from batchfit.memory.trace import NotTracedError

_BLOCK_BYTES, _EXPANDABLE_PAGE_BYTES = 512, 20 * MIB  # the allocator's own


class CudaDevice(CachingDevice):
    api = torch.cuda
    distributed_backend = "nccl"

    def __init__(self, spec: DeviceSpec) -> None:
        self._is_integrated = bool(torch.cuda.get_device_properties(spec.name).is_integrated)
        super().__init__(spec)
        self._own_settings = ""  # the allocator's, while the cap has changed them
        self._trace: CudaTrace | None = None
        self._peak_taken_at: tuple[int, int] | None = None  # the trace's events, and the reserved bytes ever freed
        self._refused_scratch = self._set_aside_bytes = 0

    @classmethod
    def count(cls) -> int:
        if torch.version.cuda is None or torch.cuda.is_initialized():
            return super().count()
        by_nvml = cuda.count_by_nvml()
        return by_nvml if by_nvml >= 0 else len(cuda_driver.cards_of_a_new_process())

    @classmethod
    def has_context(cls, index: int) -> bool:
        return cuda.has_context(index)

    @classmethod
    def empty_cache(cls) -> None:
        # These workspaces outlast empty_cache.
        cuda.clear_cublas_workspaces()
        torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        # With unified memory the driver counts the page cache as taken, though the kernel gives it up on demand.
        shared = host.room_bytes() if self._is_integrated else 0
        return max(super().free_bytes(), min(shared, self.total_bytes - self.reserved_bytes()))

    def cap(self, limit_bytes: int | None) -> None:
        super().cap(limit_bytes)
        # Garbage collection acts only under a fraction, so the cap would turn on what the real run lacks.
        wants_it_off = limit_bytes is not None and self.own_fraction() == 1
        settings = cuda.allocator_settings()
        if wants_it_off and settings["garbage_collection_threshold"]:
            self._own_settings = settings[ALLOCATOR_VARIABLE]
            cuda.set_allocator_settings(without_garbage_collection(self._own_settings))
        elif not wants_it_off and self._own_settings:
            if settings[ALLOCATOR_VARIABLE] == without_garbage_collection(self._own_settings):
                cuda.set_allocator_settings(self._own_settings)
            self._own_settings = ""

    def kept_bytes(self) -> int:
        stats = torch.cuda.memory_stats_as_nested_dict(self.index)
        return self._tensor_stat(stats, "current") + _BLOCK_BYTES * int(stats["allocation"]["small_pool"]["current"])

    def overshoot_bytes(self) -> int:
        return _EXPANDABLE_PAGE_BYTES if cuda.allocator_settings()["expandable_segments"] else 0

    def take_peak(self) -> Peak:
        peak = super().take_peak()
        earlier = self._peak_taken_at
        self._peak_taken_at = None
        if not torch.backends.cudnn.benchmark or not (trace := self._open_trace()):
            return peak
        freed = torch.cuda.memory_stats_as_nested_dict(self.index)["reserved_bytes"]["all"]["freed"]
        if earlier and freed > earlier[1]:
            peak = trace.peak_without_scratch(earlier[0], self.reserved_bytes(), self.tensor_bytes()) or peak
        self._peak_taken_at = trace.event_count(), freed
        return peak

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def finish_step(self) -> None:
        if not self.is_capturing():  # waiting would ruin a graph's capture
            super().finish_step()

    def refusal_count(self) -> int:
        return super().refusal_count() - self._refused_scratch - (self._trace.refused_scratch if self._trace else 0)

    def release(self) -> None:
        self._close_trace()
        torch.backends.cuda.cufft_plan_cache[self.index].clear()
        super().release()
        if self.baseline_bytes is not None and self.leaked_bytes() and torch.cuda.get_allocator_backend() == "native":
            cudnn_rnn.set_dropout_state_aside(self.index, self._side_stream)
            self.empty_cache()
            before = self._set_aside_bytes
            self._set_aside_bytes = cudnn_rnn.reserved_on(self.index, self._side_stream)
            self.baseline_bytes += self._set_aside_bytes - before

    def start_trace(self) -> CudaTrace:
        self._close_trace()
        self._trace = CudaTrace(self.index)
        return self._trace

    def _open_trace(self) -> CudaTrace | None:
        """Only a trace tells cuDNN's scratch from what is needed, so one runs even where the recorder wants none."""
        if not (self._trace and self._trace.is_open):
            with contextlib.suppress(NotTracedError):
                self.start_trace()
        return self._trace

    def _close_trace(self) -> None:
        trace = self._trace
        self._trace = None
        self._peak_taken_at = None
        if trace:
            trace.close()
            self._refused_scratch += trace.refused_scratch

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.index)
