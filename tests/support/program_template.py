"""Start a trial's ``python script.py`` as a fork of a process that has imported torch, which saves it five seconds.

The keeper, the confinement and all that watches the program are the real ones. Only the interpreter's own start is
left out, which the tests that give a whole command still go through.
"""

import atexit
import contextlib
import functools
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import traceback
from unittest import mock

from batchfit.programs import become, launch
from batchfit.runners.process.interpreter import start_interpreter
from batchfit.runners.process.template import Template


@functools.cache
def program_template():
    """It ends with this process."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        # With that name among its words, it is known to be on its way to becoming the program.
        start_interpreter(__name__, [subprocess.DEVNULL] * 3, [theirs.fileno(), become.__name__])
    atexit.register(ours.close)
    return Template(ours)


@contextlib.contextmanager
def forking_programs():
    def start(module, streams, files):
        return program_template().fork(streams, ["batchfit.programs.inside.start", "batchfit.programs.inside.trial"])

    with mock.patch.object(launch, "start_interpreter", start) if sys.platform == "linux" else contextlib.nullcontext():
        yield


def run_in_place(words, variables):
    from batchfit.programs.inside.start import start

    os.environ.clear()
    os.environ.update(variables)
    sys.argv[:], sys.path[:0], tempfile.tempdir = words[1:], [os.path.dirname(os.path.abspath(words[1]))], None
    start()
    status = 0
    try:
        runpy.run_path(words[1], run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException as error:
        error = error.with_traceback(error.__traceback__.tb_next)
        sys.audit("sys.excepthook", sys.excepthook, type(error), error, error.__traceback__)
        traceback.print_exception(error)
        status = 1
    sys.stdout.flush()
    os._exit(status)


def main(files):
    from batchfit.runners.process import child, template_server

    child.main, become.become = become.main, run_in_place
    template_server.main(files)
