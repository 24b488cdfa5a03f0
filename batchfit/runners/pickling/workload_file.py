"""Send live objects to workers through one nameless file.

It has two sections. *Resident* objects (datasets, datamodules, long lists) are loaded once in each worker; the
rest is loaded anew for every trial, which therefore starts from the caller's exact state. Large buffers are mapped
copy-on-write, so they are never copied, however many workers and trials use them. Where the residents hold very many
tensors, a table of those follows their pickle.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import gc
import io
import mmap
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from batchfit._compat.tensors import storage_id, typed, untyped
from batchfit.core.collecting import without_collecting
from batchfit.core.errors import CannotSendError
from batchfit.data.loaders import lightning_instance
from batchfit.runners.pickling.code import CodePickler, ModuleFiles
from batchfit.runners.pickling.culprit import find_culprit, pickles
from batchfit.runners.pickling.reducers import reduce_special
from batchfit.runners.pickling.tensor_table import belongs_in_table, grouped, ungrouped

_MAPPED_FROM_BYTES = 1 << 16  # a smaller buffer is cheaper to copy than to map
_LONG_LIST = 1000  # from here on a list is data, and no part of a model
_ALIGNMENT = 64  # as PyTorch's CPU allocator has
_MANY_TENSORS = 10_000  # from here on, pickling them one by one takes seconds


@dataclass(frozen=True)
class Section:
    start: int
    buffer_bytes: int
    pickle_bytes: int
    table_bytes: int = 0


@dataclass(frozen=True)
class FileLayout:
    main: Section
    residents: Section
    module_files: ModuleFiles  # what the pickles import


class WorkloadFile:
    def __init__(self) -> None:
        # The file has no name on POSIX, and is deleted with its last handle on Windows: no crash can leave it behind.
        self._file = tempfile.TemporaryFile(prefix="batchfit-")  # noqa: SIM115
        # An inherited descriptor; on Windows, a path.
        self.handle: int | str = self._file.name if os.name == "nt" else self._file.fileno()
        self.device_tensors: list[torch.Tensor] = []
        self._module_files: ModuleFiles = {}

    def write(self, value: object, names: dict[str, object]) -> FileLayout:
        """``names`` are the parts of the value, as the user knows them, for naming what cannot be sent."""
        residents: list[object] = []
        try:
            main = self._write(value, residents)
            resident = self._write(residents, None)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise CannotSendError(f"{tempfile.gettempdir()} has no room for the workload; set TMPDIR.") from None
            raise CannotSendError(f"{find_culprit(names, _Writer)} cannot be sent to a worker ({error}).") from None
        return FileLayout(main, resident, self._module_files)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _write(self, value: object, residents: list[object] | None) -> Section:
        file = self._file
        start = file.seek(-file.seek(0, os.SEEK_END) % mmap.ALLOCATIONGRANULARITY, os.SEEK_END)
        stream = io.BytesIO()
        place = stream, file, start
        pickler = _ResidentWriter(*place) if residents is None else _SplittingWriter(*place, residents)
        with warnings.catch_warnings(), without_collecting():
            warnings.simplefilter("ignore")  # torch warns of TypedStorage, and of hooks that are in fact sent
            pickler.dump(value)
            pickle_bytes = stream.tell()
            if isinstance(pickler, _ResidentWriter):
                pickler.dump_table()
        buffer_bytes = file.tell() - start
        file.write(stream.getbuffer())
        file.flush()
        self.device_tensors += pickler.device_tensors
        self._module_files |= pickler.module_files
        return Section(start, buffer_bytes, pickle_bytes, stream.tell() - pickle_bytes)


def can_send(value: object) -> bool:
    return pickles(value, _Writer)


class _Writer(CodePickler):
    """With no file, a dry run."""

    def __init__(self, stream: IO[bytes], file: IO[bytes] | None = None, start: int = 0) -> None:
        super().__init__(stream)
        self._file = file
        self._start = start
        self._storages: dict[int, _Storage] = {}
        self.device_tensors: list[torch.Tensor] = []

    def reducer_override(self, obj: Any) -> object:
        if isinstance(obj, torch.Tensor) and obj.device.type in ("cuda", "xpu"):
            self.device_tensors.append(obj)
        if _is_bare_tensor(obj):
            # Several times faster than the tensor's own reduction, which counts for a list of a million samples.
            return _view_of, (
                self._shared(obj.untyped_storage()),
                obj.dtype,
                obj.storage_offset(),
                tuple(obj.shape),
                obj.stride(),
            )
        if isinstance(obj, torch.TypedStorage):
            return typed, (self._shared(untyped(obj)), obj.dtype)
        if isinstance(obj, torch.UntypedStorage):
            return typed, (self._shared(obj), torch.uint8)
        if isinstance(obj, _Storage):
            on_host = obj.storage.cpu()
            data = (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr()) if on_host.nbytes() else b""
            obj.place = obj.place or self._place(memoryview(data))
            return _load_storage, (obj.place, obj.storage.device.type != "cpu")
        if type(obj) is np.ndarray and obj.nbytes >= _MAPPED_FROM_BYTES and not obj.dtype.hasobject:
            data_bytes = np.ascontiguousarray(obj).reshape(-1).view(np.uint8)
            return _load_array, (self._place(data_bytes.data), obj.dtype, obj.shape)
        return reduce_special(obj) or super().reducer_override(obj)

    def _shared(self, storage: torch.UntypedStorage) -> _Storage:
        return self._storages.setdefault(storage_id(storage), _Storage(storage))

    def _place(self, data: memoryview) -> bytes | tuple[int, int]:
        if self._file is None:
            return b""
        if data.nbytes < _MAPPED_FROM_BYTES:
            return data.tobytes()
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell() - self._start
        self._file.write(data)
        return offset, data.nbytes


class _ResidentWriter(_Writer):
    def __init__(self, stream: IO[bytes], file: IO[bytes], start: int) -> None:
        super().__init__(stream, file, start)
        self._table: list[torch.Tensor] = []
        self._before_table = _MANY_TENSORS

    def reducer_override(self, obj: Any) -> object:
        if _is_bare_tensor(obj):
            self._before_table -= 1
            if self._before_table < 0 and belongs_in_table(obj, _MAPPED_FROM_BYTES):
                self._table.append(obj)
                return _from_table, (len(self._table) - 1,)
        return super().reducer_override(obj)

    def dump_table(self) -> None:
        if self._table:
            self._before_table = sys.maxsize
            self.clear_memo()
            self.dump(grouped(self._table))


class _SplittingWriter(_Writer):
    def __init__(self, stream: IO[bytes], file: IO[bytes], start: int, residents: list[object]) -> None:
        super().__init__(stream, file, start)
        self._residents = residents
        self._positions: dict[int, int] = {}

    def persistent_id(self, obj: object) -> int | None:
        if not _is_resident(obj):
            return None
        if id(obj) not in self._positions:
            self._positions[id(obj)] = len(self._residents)
            self._residents.append(obj)
        return self._positions[id(obj)]


def _is_resident(obj: Any) -> bool:
    kind = type(obj)
    if kind is list:
        return len(obj) >= _LONG_LIST and not isinstance(obj[0], (torch.nn.Parameter, torch.nn.Module))
    if kind in (str, int, tuple, dict, bool, float):
        return False
    # A stream may keep its position, so each trial gets its own.
    is_dataset = issubclass(kind, Dataset) and not issubclass(kind, (IterableDataset, torch.nn.Module))
    return is_dataset or lightning_instance(obj, "LightningDataModule") is not None


@dataclass(eq=False)
class _Storage:
    """One object for each storage, so that pickle's memo keeps views and tied weights shared."""

    storage: torch.UntypedStorage
    place: bytes | tuple[int, int] = b""


class WorkloadReader:
    """The worker's side. Tensors that were on an accelerator arrive on ``device``."""

    def __init__(self, file: int | str, layout: FileLayout, device: torch.device) -> None:
        self._layout = layout
        self._device = device
        self._descriptor = file
        if sys.platform == "win32":
            self._descriptor = os.open(str(file), os.O_RDONLY | os.O_BINARY | os.O_TEMPORARY)
        with without_collecting():
            buffers, table = _held_table.pop() if _held_table else _read_table(int(self._descriptor), layout.residents)
            self._residents = _read(int(self._descriptor), layout.residents, buffers, device, table)

    def load(self) -> Any:
        descriptor = int(self._descriptor)
        section = self._layout.main
        return _read(descriptor, section, _buffers(descriptor, section), self._device, self._residents)


_held_table: list[tuple[mmap.mmap | None, list[torch.Tensor]]] = []


def hold_table(descriptor: int, layout: FileLayout) -> None:
    """For the readers in this process's forks."""
    with without_collecting():
        _held_table.append(_read_table(descriptor, layout.residents))
        gc.freeze()


def _read_table(descriptor: int, section: Section) -> tuple[mmap.mmap | None, list[torch.Tensor]]:
    buffers = _buffers(descriptor, section)
    groups = _read(descriptor, section, buffers, torch.device("cpu"), [], is_table=True) if section.table_bytes else []
    return buffers, ungrouped(groups)


def _buffers(descriptor: int, section: Section) -> mmap.mmap | None:
    length = section.buffer_bytes
    return mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=section.start) if length else None


def _read(
    descriptor: int,
    section: Section,
    buffers: mmap.mmap | None,
    device: torch.device,
    numbered: Sequence[object],
    is_table: bool = False,
) -> Any:
    length = section.buffer_bytes + section.pickle_bytes + section.table_bytes
    # Workers share the descriptor's position, so the pickle is mapped too rather than read.
    with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=section.start) as view:
        view.seek(section.buffer_bytes + (section.pickle_bytes if is_table else 0))
        return _Reader(view, buffers, device, numbered).load()


class _Reader(pickle.Unpickler):
    """``numbered`` is what the pickle refers to by number: the residents, or for those the table's tensors."""

    def __init__(
        self, stream: Any, buffers: mmap.mmap | None, device: torch.device, numbered: Sequence[object]
    ) -> None:
        super().__init__(stream)
        self._buffers = buffers
        self._device = device
        self._numbered = numbered

    def persistent_load(self, position: int) -> object:
        return self._numbered[position]

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        if found is _from_table:
            return self._numbered.__getitem__
        if found in (_load_storage, _load_array):
            buffers = self._buffers
            device = self._device
            return lambda *arguments: found(*arguments, buffers, device)
        return found


def _from_table(number: int) -> torch.Tensor:
    raise pickle.UnpicklingError(f"Tensor {number} is in a table, which only a WorkloadReader has.")


def _load_storage(
    place: bytes | tuple[int, int], on_accelerator: bool, buffers: mmap.mmap, device: torch.device
) -> object:
    if isinstance(place, tuple):
        data = torch.frombuffer(buffers, dtype=torch.uint8, offset=place[0], count=place[1])
    else:
        data = torch.frombuffer(bytearray(place), dtype=torch.uint8).clone() if place else torch.empty(0, device="cpu")
    return (data.to(device) if on_accelerator else data).untyped_storage()


def _is_bare_tensor(obj: Any) -> bool:
    if type(obj) is not torch.Tensor or not obj.is_cpu or obj.layout != torch.strided:
        return False
    return not (obj.requires_grad or obj.is_quantized or obj.is_nested or obj.is_conj() or obj.is_neg() or vars(obj))


def _view_of(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *geometry)


def _load_array(
    place: tuple[int, int], dtype: np.dtype, shape: tuple[int, ...], buffers: mmap.mmap, device: object
) -> np.ndarray:
    return np.ndarray(shape, dtype, buffers, place[0])
