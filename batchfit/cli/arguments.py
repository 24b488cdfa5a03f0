"""The command's flags."""

import argparse

import batchfit
from batchfit.cli import find, preflight
from batchfit.core.settings import MODES

_FACTORY = "module:function or file.py:function"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="batchfit",
        description="Find a PyTorch batch size that survives the whole real run.",
        epilog="Exit status: 0 it fits, 1 it does not fit as asked, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"batchfit {batchfit.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="size a small transformer; needs no download")
    demo.set_defaults(run=find.run_demo)
    single = commands.add_parser("find", help="size your own model")
    single.add_argument("factory", metavar="FACTORY", help=f"{_FACTORY}; returns (model, data) or a dict of arguments")
    single.set_defaults(run=find.run_find)
    for command in (demo, single):
        _add_shared(command)
        command.add_argument("--mode", choices=MODES, help="how to search (default: auto)")
        command.add_argument("--target-batch-size", type=int, metavar="N", help="the global batch to plan for")
        command.add_argument("--max-size", type=int, metavar="N", help="the largest per-device size to try")
        command.add_argument("--multiple-of", type=int, metavar="N", help="try only multiples of N")
        command.add_argument("--world-size", type=int, metavar="N", help="the number of ranks")
        command.add_argument("--precision", help="32-true, 16-mixed, bf16-mixed or bf16-true")

    sweep = commands.add_parser("preflight", help="check a sweep before it is launched")
    sweep.set_defaults(run=preflight.run_preflight)
    sweep.add_argument("file", metavar="FILE", help="a W&B sweep, or a Hydra config with hydra.sweeper.params")
    sweep.add_argument("--factory", required=True, help=f"{_FACTORY}; takes the configuration as a dict")
    _add_shared(sweep)
    sweep.add_argument("--html", metavar="FILE", help="also write a page with plots")
    sweep.add_argument("--batch-key", metavar="NAME", help="the parameter that holds the batch size")
    sweep.add_argument("--batch-size", type=int, metavar="N", help="for a space without one (default: the loader's)")
    sweep.add_argument("--max-configs", type=int, default=30, metavar="N", help="the most to check (default: 30)")
    sweep.add_argument("--seed", type=int, default=0, help="of the random sample (default: 0)")
    sweep.add_argument("--ray", nargs="?", const=True, default=False, metavar="ADDRESS", help="run on a Ray cluster")
    sweep.add_argument(
        "--resume", action=argparse.BooleanOptionalAction, default=True, help="carry on from an interrupted check"
    )
    return parser


def _add_shared(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", metavar="FILE", help="also write the result as JSON")
    command.add_argument("--memory-limit", metavar="SIZE", help='such as "8GiB" (default: what is free)')
    command.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: the best there is)")
    command.add_argument("--margin", type=float, metavar="SHARE", help="of the memory to leave unused (default: 0.05)")
    command.add_argument("--allow-writes", action="append", metavar="PATH", help="where trials may really write")
    command.add_argument("--quiet", action="store_true", help="show no progress")
