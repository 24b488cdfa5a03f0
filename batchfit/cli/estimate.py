"""``batchfit estimate``."""

from batchfit.cli.flags import Commands


def add_command(commands: Commands) -> None:
    pass
