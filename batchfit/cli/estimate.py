"""``batchfit estimate``."""

import argparse
import json
from typing import Any

from batchfit.cli.find import from_factory
from batchfit.cli.flags import FACTORY, LIMITS, WAITS, Commands, add_flags, given_options
from batchfit.cli.output import deliver
from batchfit.core.errors import DoesNotFitError, InputError
from batchfit.estimates.api import SHARDINGS, estimate_arguments
from batchfit.estimates.gpus import Gpu, find_gpu, known_gpus
from batchfit.factory import call_factory, load_factory
from batchfit.report.result import Result
from batchfit.report.text import describe_estimates


def add_command(commands: Commands) -> None:
    command = commands.add_parser(
        "estimate",
        help="size a model for GPUs that are not there",
        epilog=f"GPUs: {', '.join(gpu.name for gpu in known_gpus())}.",
    )
    command.set_defaults(run=run_estimate)
    command.add_argument("factory", metavar="FACTORY", help=f"{FACTORY}; returns (model, data) or a dict of arguments")
    command.add_argument(
        "--gpu", action="append", required=True, metavar="NAME", help='such as A100-80GB or "24GiB"; repeat for several'
    )
    command.add_argument("--sharding", choices=SHARDINGS, help="how several ranks hold the model (default: ddp)")
    add_flags(command, "memory_limit", "margin", "precision", "mode", "world_size", "min_size", *LIMITS)
    add_flags(command, "max_trials", *WAITS, "html", "allow_writes", "quiet", "verbose")
    command.add_argument("--json", metavar="FILE", help="also write the result as JSON; for several GPUs, a list")


def run_estimate(arguments: argparse.Namespace) -> bool:
    options = given_options(arguments)
    gpus = list(dict.fromkeys(find_gpu(name) for names in arguments.gpu for name in names.split(",")))
    if arguments.html and len(gpus) > 1:
        raise InputError("--html draws one result, so it takes one --gpu.")

    def build() -> dict[str, Any]:
        from batchfit.estimates.weightless import call_without_weights

        return call_without_weights(lambda: call_factory(load_factory(arguments.factory)))

    def for_each_gpu(**given: Any) -> dict[str, Result | str]:
        return {gpu.name: _result_or_why_not(given, gpu, arguments.sharding) for gpu in gpus}

    if len(gpus) == 1:
        result = from_factory(lambda **given: estimate_arguments(given, gpus[0], arguments.sharding), build, options)
        deliver(result, {arguments.json: result.to_json, arguments.html: result.to_html})
        return True
    answers = from_factory(for_each_gpu, build, options)
    deliver(describe_estimates(answers), {arguments.json: lambda: _as_json(answers)})
    return all(isinstance(answer, Result) for answer in answers.values())


def _result_or_why_not(given: dict[str, Any], gpu: Gpu, sharding: str | None) -> Result | str:
    try:
        return estimate_arguments(given, gpu, sharding)
    except DoesNotFitError as error:
        return str(error)


def _as_json(answers: dict[str, Result | str]) -> str:
    stored = [
        json.loads(answer.to_json())
        if isinstance(answer, Result)
        else {"estimated_for": name, "batch_size": None, "message": answer}
        for name, answer in answers.items()
    ]
    return json.dumps(stored, indent=2)
