"""The ``batchfit`` command."""

import contextlib
import logging
import sys
from collections.abc import Sequence

from batchfit.cli.arguments import parse
from batchfit.core.errors import BatchFitError, DoesNotFitError
from batchfit.core.log import logging_to
from batchfit.report.text import printable

FITS, DOES_NOT_FIT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        with logging_to(_Saying()) if arguments.verbose else contextlib.nullcontext():
            return FITS if arguments.run(arguments) else DOES_NOT_FIT
    except BatchFitError as error:
        _say(str(error))
        return DOES_NOT_FIT if isinstance(error, DoesNotFitError) else BAD_INPUT
    except KeyboardInterrupt:
        _say("interrupted")
        return INTERRUPTED


class _Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(printable(record.getMessage()))


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the exit status still tells
        print(f"batchfit: {text}", file=sys.stderr)
