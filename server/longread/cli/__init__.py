"""The command line. Nothing heavy is imported until a command runs."""

import sys
from collections.abc import Sequence

import click

from longread.cli.commands import command_group
from longread.common.errors import LongreadError, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 if an input or a page failed, 2 for a usage error, 130 on Ctrl-C."""
    try:
        exit_status: int = command_group.main(argv, prog_name="longread", standalone_mode=False)
        return exit_status
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except LongreadError as error:
        print(f"longread: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except click.Abort as error:  # click raises it in place of both KeyboardInterrupt and EOFError
        if isinstance(error.__cause__, EOFError):
            raise
        return 130
