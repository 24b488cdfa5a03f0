"""The command's flags."""

from __future__ import annotations

import argparse

import batchfit
from batchfit.cli import find
from batchfit.settings import MODES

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
    return parser


def _add_shared(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", metavar="FILE", help="also write the result as JSON")
    command.add_argument("--memory-limit", metavar="SIZE", help='such as "8GiB" (default: what is free)')
    command.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: the best there is)")
    command.add_argument("--margin", type=float, metavar="SHARE", help="of the memory to leave unused (default: 0.05)")
    command.add_argument("--quiet", action="store_true", help="show no progress")
