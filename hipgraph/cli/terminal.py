"""Printing. Names come from other people's files, so nothing here reads markup or passes on a control character."""

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_UNLIMITED_WIDTH = 10_000


def say(line: str = "") -> None:
    _console(sys.stdout).print(_text(line, sys.stdout), soft_wrap=True)


def complain(message: str) -> None:
    """Writes to standard error. Messages quote the names in them, so their line breaks are our own."""
    for line in message.split("\n"):
        _console(sys.stderr).print(_text(line, sys.stderr), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints the rows after an empty line, without the columns that none of them fills."""
    cells = [[_text(str(cell), sys.stdout) for cell in row] for row in rows]
    used = [index for index in range(len(headings)) if any(row[index] for row in cells)]
    grid = Table(*(Column(headings[index], overflow="fold") for index in used), box=None, pad_edge=False)
    for row in cells:
        grid.add_row(*(row[index] for index in used))
    say()
    _console(sys.stdout).print(grid)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _console(stream: TextIO) -> Console:
    # In a pipe, a row stays on one line.
    return Console(file=stream, width=None if stream.isatty() else _UNLIMITED_WIDTH)


def _text(line: str, stream: TextIO) -> Text:
    printable = "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
    return Text(printable.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
