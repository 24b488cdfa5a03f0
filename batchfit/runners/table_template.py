"""A template that has also built a dataset's table of tensors, which takes seconds that each worker is then spared."""

import contextlib
import socket
from collections.abc import Iterator

from batchfit.devices import glibc
from batchfit.runners.pickling.workload_file import FileLayout, hold_table
from batchfit.runners.process.child import ParentConnection
from batchfit.runners.process.parent import Process
from batchfit.runners.process.template import Template


@contextlib.contextmanager
def with_table(template: Template | None, file: int | str, layout: FileLayout) -> Iterator[Template | None]:
    if template is None or not layout.residents.table_bytes:
        yield template
        return
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            process = Process(f"{__name__}:serve", [file, theirs.fileno()], template, layout.module_files)
        with contextlib.closing(process):
            process.send(layout)
            yield Template(ours, template.has_real_speed)


def serve(parent: ParentConnection) -> None:
    from batchfit.runners.process import template_server

    file, connection = map(int, parent.files)
    hold_table(file, parent.receive())
    glibc.fill_slivers()
    template_server.main([connection])
