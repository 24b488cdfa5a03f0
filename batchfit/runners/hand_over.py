"""Workers that can make way for a program that runs their workload to its end."""

import contextlib
import socket
from collections.abc import Iterator
from typing import TypeVar

from batchfit.devices.kinds import kind_of
from batchfit.runners.in_workers import WorkerRunner
from batchfit.runners.process.template import shared_template
from batchfit.runners.sent_workload import SentWorkload
from batchfit.runners.stations import RealStation
from batchfit.runners.table_template import with_table

Value = TypeVar("Value")


class YieldingRunner(WorkerRunner):
    """In a launched job, every rank must make the same calls."""

    _has_table = True

    @property
    def is_first_rank(self) -> bool:
        return self._ranks is None or self._ranks.rank == 0

    def of_each_rank(self, value: Value) -> list[Value]:
        return self._from_all_ranks([value])

    @contextlib.contextmanager
    def handed_over(self) -> Iterator[SentWorkload]:
        """Inside there are no workers, so that other processes have this machine's devices to themselves."""
        self._end_workers()
        self._table.close()
        host = socket.gethostname()
        specs = [(host, station.spec) for station in self._stations if isinstance(station, RealStation)]
        here = [spec for name, spec in self._from_all_ranks(specs) if name == host]
        names = [spec.name for spec in here]
        if not kind_of(self.device_name).is_host:
            names = list(dict.fromkeys(names))  # a launcher may show each rank only its own card
        yield SentWorkload(
            self._file.handle,
            self._layout,
            self._torch_settings,
            self.device_name,
            specs[0][1].caller,
            self._settings.world_size,
            tuple(names),
            self._ranks.backend if self._ranks else None,
        )
        self._has_table = False

    def _start_workers(self) -> None:
        if not self._has_table:
            self._has_table = True
            template = self._table.enter_context(shared_template())
            self._template = self._table.enter_context(with_table(template, self._file.handle, self._layout))
        super()._start_workers()
