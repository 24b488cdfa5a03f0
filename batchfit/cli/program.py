"""``batchfit find -- COMMAND`` and ``batchfit run``."""

import argparse
import os
from typing import NoReturn

import batchfit
from batchfit.cli.flags import given_settings
from batchfit.cli.output import deliver
from batchfit.core.errors import DoesNotFitError
from batchfit.core.files import write_whole
from batchfit.core.settings import Settings
from batchfit.programs.become import become
from batchfit.programs.command import Command
from batchfit.report import programs as prose
from batchfit.report.progress import Progress


def find_for_program(arguments: argparse.Namespace) -> bool:
    from batchfit.finder.program import search_command

    command, settings = _checked(arguments)
    result, _ = search_command(command, settings, arguments.device, arguments.time_budget)
    deliver(result, {arguments.json: result.to_json, arguments.html: result.to_html})
    return True


def run_program(arguments: argparse.Namespace) -> NoReturn:
    from batchfit.programs.answers import RememberedAnswer

    command, settings = _checked(arguments)
    answer = RememberedAnswer(command, settings, batchfit.__version__, arguments.device, arguments.time_budget)
    progress = Progress(True)
    if result := None if arguments.search_again else answer.recall():
        Progress(settings.progress).say(prose.REMEMBERED.format(size=result.batch_size))
        Progress(settings.progress).warn(result.unseen, result.warnings)
    else:
        from batchfit.finder.program import search_command

        result, inputs = search_command(command, settings, arguments.device, arguments.time_budget)
        if reason := answer.keep(result, inputs):
            progress.say(prose.NOT_REMEMBERED.format(reason=reason), "yellow")
    if not settings.progress:  # ``run`` prints no report, and this is no progress
        progress.warn(result.unseen, ())
    for path, text in ((arguments.json, result.to_json), (arguments.html, result.to_html)):
        if path:
            write_whole(path, text() + "\n")
    if result.plan.accumulation_steps > 1 and not command.takes_accumulation:
        raise DoesNotFitError(prose.accumulation_not_taken(result.plan), result.trials)
    become(command.filled(result.batch_size, result.plan.accumulation_steps), os.environ)


def _checked(arguments: argparse.Namespace) -> tuple[Command, Settings]:
    settings = Settings(**given_settings(arguments))
    return Command.checked(arguments.command, arguments.repeat_script), settings
