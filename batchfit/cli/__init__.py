"""The ``batchfit`` command."""

import contextlib
import sys
from collections.abc import Sequence

from batchfit.cli.arguments import parse
from batchfit.core.errors import BatchFitError, DoesNotFitError

FITS, DOES_NOT_FIT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        return FITS if arguments.run(arguments) else DOES_NOT_FIT
    except BatchFitError as error:
        _say(str(error))
        return DOES_NOT_FIT if isinstance(error, DoesNotFitError) else BAD_INPUT
    except KeyboardInterrupt:
        _say("interrupted")
        return INTERRUPTED


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the exit status still tells
        print(f"batchfit: {text}", file=sys.stderr)
