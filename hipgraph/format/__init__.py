"""Graph files, in hipDNN's binary and JSON forms.

Either form is read into a record of the schema's fields, and one conversion checks that and makes it a program.
"""

import os
from pathlib import Path

from hipgraph.errors import FormatError, GraphError
from hipgraph.format import binary_writer, files, forms, json_writer, records
from hipgraph.format.schema import GRAPH
from hipgraph.program import Program

__all__ = ["deserialize", "is_json", "load", "save", "serialize"]


def save(program: Program, path: str | os.PathLike[str]) -> None:
    path = files.as_path(path)
    files.write(path, json_writer.write(records.of_program(program)) if is_json(path) else serialize(program))


def is_json(path: Path) -> bool:
    """Whether a graph that is saved there takes the JSON form."""
    return path.name.lower().endswith(".json")


def load(path: str | os.PathLike[str]) -> Program:
    path = files.as_path(path)
    return _program_in(files.read(path), repr(str(path)))


def serialize(program: Program) -> bytes:
    return binary_writer.write(records.of_program(program), GRAPH)


def deserialize(data: bytes | bytearray | memoryview | str) -> Program:
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")  # the reader refuses a lone surrogate, and says where it is
    if not isinstance(data, bytes | bytearray | memoryview):
        raise FormatError(f"expected a graph's bytes or JSON, got {type(data).__name__}; hipgraph.load reads a file")
    return _program_in(bytes(data), "the graph")


def _program_in(data: bytes, source: str) -> Program:
    try:
        return records.as_program(forms.read(data))
    except (FormatError, GraphError) as error:
        raise FormatError(f"cannot load {source}: {error}") from None
