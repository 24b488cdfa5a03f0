"""``batchfit advise``."""

import argparse
from typing import Any

from batchfit.advice.api import advise
from batchfit.cli.find import from_factory
from batchfit.cli.flags import FACTORY, LIMITS, SHARED, WAITS, Commands, add_flags, given_options
from batchfit.cli.output import deliver
from batchfit.estimates.api import SHARDINGS
from batchfit.estimates.gpus import find_gpu
from batchfit.factory import call_factory, load_factory


def run_advise(arguments: argparse.Namespace) -> bool:
    options = given_options(arguments)
    options |= {name: value for name in ("gpu", "sharding") if (value := getattr(arguments, name)) is not None}
    if arguments.gpu is not None:
        find_gpu(arguments.gpu)  # before the factory, which may be slow

    def build() -> dict[str, Any]:
        return call_factory(load_factory(arguments.factory))

    def build_without_weights() -> dict[str, Any]:
        from batchfit.estimates.weightless import call_without_weights

        return call_without_weights(build)

    advice = from_factory(advise, build if arguments.gpu is None else build_without_weights, options)
    deliver(advice, {arguments.json: advice.to_json})
    return bool(advice.batch_size) or any(option.batch_size for option in advice.options)


def add_command(commands: Commands) -> None:
    command = commands.add_parser("advise", help="try the changes that would make a larger batch fit")
    command.set_defaults(run=run_advise, html=None)
    command.add_argument("factory", metavar="FACTORY", help=f"{FACTORY}; returns (model, data) or a dict of arguments")
    command.add_argument("--gpu", metavar="NAME", help='estimate for a GPU that is not there, such as "RTX 3090"')
    command.add_argument("--sharding", choices=SHARDINGS, help="with --gpu, how ranks share the model")
    add_flags(command, *SHARED, "precision", "world_size", *LIMITS, *WAITS)
