"""Flags that several commands have."""

import argparse
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
FACTORY = "module:function or file.py:function"


def add_shared(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", metavar="FILE", help="also write the result as JSON")
    command.add_argument("--memory-limit", metavar="SIZE", help='such as "8GiB" (default: what is free)')
    command.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: the best there is)")
    command.add_argument("--margin", type=float, metavar="SHARE", help="of the memory to leave unused (default: 0.05)")
    command.add_argument("--allow-writes", action="append", metavar="PATH", help="where trials may really write")
    command.add_argument("--quiet", action="store_true", help="show no progress")


def add_html(command: argparse.ArgumentParser) -> None:
    command.add_argument("--html", metavar="FILE", help="also write a page with plots of the memory")
