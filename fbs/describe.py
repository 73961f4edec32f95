"""Writes hipgraph/format/schema.json, the description of this folder that drives the codec.

Usage: python fbs/describe.py PATH_OF_FLATC
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SCHEMA = Path(__file__).resolve().with_name("graph.fbs")
DESCRIPTION = SCHEMA.parent.parent / "hipgraph/format/schema.json"

# The slots that we need of a compiled schema, so that flatc can print one as JSON.
_COMPILED_SCHEMA = """
enum Base : byte {
  none, tag, bool, byte, ubyte, short, ushort, int, uint, long, ulong, float, double,
  string, vector, object, union, array
}
table Type { base: Base; element: Base; index: int = -1; length: ushort; }
table Field {
  name: string; type: Type; slot: ushort; offset: ushort; integer: long; real: double;
  slot_6: bool; slot_7: bool; slot_8: bool; slot_9: uint; slot_10: uint; optional: bool; padding: ushort;
}
table Object { name: string; fields: [Field]; is_struct: bool; }
table Member { name: string; number: long; }
table Enum { name: string; members: [Member]; is_union: bool; underlying: Type; }
table Schema { objects: [Object]; enums: [Enum]; }
root_type Schema;
"""


def describe(flatc: str) -> dict[str, Any]:
    """Members are listed by number and fields by slot, each with its type as fbs/ spells it."""
    compiled = _compile(flatc)
    description: dict[str, Any] = {"enums": {}, "unions": {}, "structs": {}, "tables": {}}
    for enum in compiled["enums"]:
        members = enum["members"]
        if [member["number"] for member in members] != list(range(len(members))):
            sys.exit(f"the codec needs the members of {enum['name']} to count up from 0")
        if enum["underlying"]["base"] not in ("byte", "tag"):
            sys.exit(f"the codec needs {enum['name']} to be stored in a byte")
        description["unions" if enum["is_union"] else "enums"][_name(enum)] = [member["name"] for member in members]
    for table in compiled["objects"]:
        fields = sorted(table["fields"], key=lambda field: field["slot"])
        if any(field["padding"] for field in fields):
            sys.exit(f"the codec needs the struct {table['name']} to have no padding")
        description["structs" if table["is_struct"] else "tables"][_name(table)] = {
            field["name"]: _type(field["type"], compiled) + _default(field)
            for field in fields
            if field["type"]["base"] != "tag"
        }
    return description


def _compile(flatc: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compiled.fbs").write_text(_COMPILED_SCHEMA)
        subprocess.run([flatc, "--binary", "--schema", SCHEMA], cwd=folder, check=True)
        Path(folder, "graph.bfbs").rename(Path(folder, "graph.bin"))
        as_json = ["--json", "--strict-json", "--defaults-json", "--raw-binary", "--no-warnings"]
        subprocess.run([flatc, *as_json, "compiled.fbs", "--", "graph.bin"], cwd=folder, check=True)
        return json.loads(Path(folder, "graph.json").read_text())


def _name(definition: Any) -> str:
    return str(definition["name"].rpartition(".")[2])


def _type(type_: Any, compiled: Any) -> str:
    base, index = type_["base"], type_["index"]
    if base in ("vector", "array"):
        element = _type({**type_, "base": type_["element"]}, compiled)
        return f"[{element}]" if base == "vector" else f"[{element}:{type_['length']}]"
    return str(base) if index < 0 else _name(compiled["objects" if base == "object" else "enums"][index])


def _default(field: Any) -> str:
    if field["optional"] and field["type"]["base"] not in ("string", "vector", "object", "union", "array"):
        return " = null"
    default = field["integer"] or field["real"]
    return f" = {default}" if default else ""


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    DESCRIPTION.write_text(json.dumps(describe(str(Path(sys.argv[1]).resolve())), indent=2) + "\n")
