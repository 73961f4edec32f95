"""`hipgraph convert`."""

from pathlib import Path
from typing import Annotated

import typer

from hipgraph.graph import load


def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A graph, in the binary or the JSON form.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="JSON if it ends in .json, else binary.")],
) -> None:
    """Check a graph and save it as JSON or binary."""
    load(source).save(target)
