"""The ``batchfit`` command."""

import sys
from collections.abc import Sequence

from batchfit.cli.arguments import build_parser
from batchfit.core.errors import BatchFitError, DoesNotFitError

FITS, DOES_NOT_FIT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return FITS if arguments.run(arguments) else DOES_NOT_FIT
    except BatchFitError as error:
        print(f"batchfit: {error}", file=sys.stderr)
        return DOES_NOT_FIT if isinstance(error, DoesNotFitError) else BAD_INPUT
    except KeyboardInterrupt:
        print("batchfit: interrupted", file=sys.stderr)
        return INTERRUPTED
