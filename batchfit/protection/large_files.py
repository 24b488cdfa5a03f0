"""A file that is opened for writing is often only read. If it is large, it is copied only once it is written."""

import _io
import ctypes
import io
import mmap
import os
import re
import sqlite3
import stat
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from batchfit.core.units import MIB
from batchfit.protection.locations import Place, native
from batchfit.protection.patching import Handlers
from batchfit.protection.view import MountedView, View, status

Function = Callable[..., Any]
LARGE_BYTES = 16 * MIB  # a smaller file is copied before anyone would notice
_MAP_FIXED = 0x10


def is_large(view: View, place: Place) -> bool:
    found = None if view.is_direct(place) or place.path in view.before_reading else status(place.location)
    return found is not None and stat.S_ISREG(found.st_mode) and found.st_size > LARGE_BYTES


class _CopiedOnWrite(_io.FileIO):
    def __init__(self, view: View, place: Place, name: Any, mode: str) -> None:
        self._view: View | None = view
        self._path = place.path
        super().__init__(name, mode, opener=self._read_only(place))

    def _read_only(self, place: Place) -> Callable[[str, int], int]:
        def opener(_: str, flags: int) -> int:
            self._flags = flags
            return native.open(place.location, flags & ~(os.O_WRONLY | os.O_RDWR | os.O_CREAT))

        return opener

    def fileno(self) -> int:
        """Whoever has the descriptor may write through it, so this is where the copy is made."""
        if view := self._view:
            copy = native.open(view.for_writing(view.place(self._path)), self._flags)
            os.lseek(copy, self.tell(), os.SEEK_SET)
            os.dup2(copy, super().fileno(), inheritable=False)
            os.close(copy)
            self._view = None
        return super().fileno()

    def write(self, data: Any) -> int:
        self.fileno()
        return super().write(data)

    def truncate(self, size: int | None = None) -> int:
        self.fileno()
        return super().truncate(size)


def open_lazily(
    view: View, place: Place, name: object, mode: str, buffering: int = -1, *text: Any, **named: Any
) -> object:
    raw = _CopiedOnWrite(view, place, name, mode.replace("t", ""))
    buffered = (io.BufferedRandom if "+" in mode else io.BufferedWriter)(raw) if buffering else raw
    if "b" in mode:
        return buffered
    named = {key: value for key, value in named.items() if key in ("encoding", "errors", "newline")}
    return io.TextIOWrapper(buffered, *text[:3], **named)


class _PrivateMap:
    """A whole file, mapped copy-on-write until something else wants to see what was written."""

    def __init__(self, view: View, place: Place) -> None:
        self._view = view
        self._path = place.path
        with _io.FileIO(place.existing()) as file:
            self.pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))

    def __call__(self) -> None:
        with _io.FileIO("/proc/self/smaps") as file:
            written = re.search(rb"(?ms)^%x-.*?^Anonymous: +(\d+)" % self._address, file.readall())
        if written and not int(written[1]):
            return
        view = self._view
        length = len(self.pages)
        del view.before_reading[self._path]
        with _io.open(view.for_writing(view.place(self._path), keep=False), "r+b") as copy:
            copy.write(self.pages)
            copy.flush()
            # From now on the same addresses are the copy's pages.
            sized = ctypes.c_void_p(self._address), ctypes.c_size_t(length)
            protection = mmap.PROT_READ | mmap.PROT_WRITE
            ctypes.CDLL(None).mmap(*sized, protection, mmap.MAP_SHARED | _MAP_FIXED, copy.fileno(), ctypes.c_long(0))


def memmap(
    view: View,
    original: Function,
    kind: type,
    filename: Any,
    dtype: object = "uint8",
    mode: str = "r+",
    offset: int = 0,
    shape: object = None,
    order: str = "C",
) -> object:
    """NumPy's default mode is "r+", so that is how large datasets are often read."""
    numpy = sys.modules["numpy"]
    if sys.platform == "linux" and mode in ("r+", "readwrite") and isinstance(filename, (str, os.PathLike)):
        if is_large(view, place := view.place(filename)):
            view.before_reading[place.path] = _PrivateMap(view, place)
        if isinstance(private := view.before_reading.get(place.path), _PrivateMap):
            item_bytes = numpy.dtype(dtype).itemsize
            room = len(private.pages) - offset
            shape = room // item_bytes if shape is None else shape
            if numpy.prod(shape) * item_bytes <= room:
                array = numpy.ndarray.__new__(kind, shape, dtype, private.pages, offset, order=order)
                vars(array).update(_mmap=private.pages, filename=place.path, offset=offset, mode="r+")
                return array
    return original(kind, filename, dtype, mode, offset, shape, order)


def flush_memmap(view: View, original: Function, array: Any) -> None:
    view.before_reading.get(str(array.filename), lambda: None)()
    original(array)


class _Cursor(sqlite3.Cursor):
    def _run(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(super(), method)(*arguments)
        except sqlite3.OperationalError as error:
            if "readonly" not in str(error) or not (reopen := vars(self.connection).pop("reopen", None)):
                raise
        reopen()
        return getattr(super(), method)(*arguments)

    def execute(self, *arguments: Any) -> Any:
        return self._run("execute", *arguments)

    def executemany(self, statement: str, rows: Any) -> Any:
        return self._run("executemany", statement, list(rows))

    def executescript(self, script: str) -> Any:
        return self._run("executescript", script)


class _Connection(sqlite3.Connection):
    """Reads the user's database, and opens a copy in its place when a statement would write."""

    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)

    def execute(self, *arguments: Any) -> Any:
        return self.cursor().execute(*arguments)

    def executemany(self, *arguments: Any) -> Any:
        return self.cursor().executemany(*arguments)

    def executescript(self, script: str) -> Any:
        return self.cursor().executescript(script)


def connect(view: View, original: Function, database: Any, *rest: Any, **named: Any) -> sqlite3.Connection:
    path = os.fsdecode(database)
    query = ""
    if named.get("uri") and path.startswith("file:"):
        path, query = unquote(urlsplit(path).path), urlsplit(path).query
    mode = parse_qs(query).get("mode", ["rwc"])[0]
    if path in ("", ":memory:") or mode == "memory" or view.is_allowed(place := view.place(path)):
        return original(database, *rest, **named)
    # Even a reader writes to the files beside a database, unless it takes the database to be immutable.
    beside = [suffix for suffix in ("-wal", "-journal") if status(f"{place.location}{suffix}")]
    named |= {"uri": True}

    def copy() -> str:
        location = view.for_writing(view.place(path), create=mode == "rwc")
        for suffix in beside if location != place.location else ():
            native.rename(view.for_writing(view.place(place.path + suffix)), location + suffix)
        return f"file:{quote(location)}?{query}"

    if beside or not is_large(view, place) or "factory" in named:
        return original(copy(), *rest, **named)
    connection = original(f"file:{quote(place.existing())}?immutable=1", *rest, **named, factory=_Connection)
    if mode != "ro":
        connection.reopen = partial(_reopen, connection, copy, rest, named)
    return connection


def _reopen(connection: sqlite3.Connection, copy: Callable[[], str], rest: Any, named: dict[str, Any]) -> None:
    kept = {name: getattr(connection, name) for name in ("row_factory", "text_factory", "isolation_level")}
    sqlite3.Connection.__init__(connection, copy(), *rest, **named)
    for name, value in kept.items():
        setattr(connection, name, value)


def open_with_care(
    view: MountedView, original: Function, file: Any, mode: str = "r", *rest: Any, **named: Any
) -> object:
    """The kernel copies a whole file as soon as it is opened for writing."""
    keeps_content = "a" in mode or ("r" in mode and "+" in mode)
    is_plain = not isinstance(file, int) and not named.get("opener") and not any(map(callable, rest))
    if is_plain and (keeps_content or view.before_reading):
        place = view.place(file)
        view.before_reading.get(place.path, lambda: None)()
        if keeps_content and is_large(view, place):
            return open_lazily(view, place, file, mode, *rest, **named)
    return original(file, mode, *rest, **named)


HANDLERS: Handlers = {
    "numpy": {"memmap:__new__": memmap, "memmap:flush": flush_memmap},
    "sqlite3": {"connect": connect},
}
