"""The `hipgraph` command. Each module that is named after a command holds it."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

import typer

from hipgraph.cli import bench, compile, convert, doctor, run, show, terminal
from hipgraph.cli.verdicts import BAD_INPUT
from hipgraph.errors import HipGraphError

app = typer.Typer(
    cls=terminal.Commands,
    help="Run, inspect, convert and time saved graphs. Exit status: 0 success, 1 a failed check, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(show.show)
app.command()(convert.convert)
app.command()(bench.bench)
app.command()(compile.compile)
app.command()(doctor.doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_where: terminal.complain(f"warning: {message}")
        try:
            app(arguments, prog_name="hipgraph")
        except HipGraphError as error:
            terminal.complain(f"error: {error}")
            sys.exit(BAD_INPUT)
        except MemoryError as error:
            terminal.complain(f"error: out of host memory: {error}")
            sys.exit(BAD_INPUT)
        except OSError as error:  # such as standard output on a full disk
            with suppress(OSError):
                sys.stdout.close()  # or Python would try to flush it again at exit
            terminal.complain(f"error: {error}")
            sys.exit(BAD_INPUT)
