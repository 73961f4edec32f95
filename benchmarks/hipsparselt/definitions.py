"""Reading a file of hipSPARSELt's test definitions, and expanding it into distinct cases."""

import fnmatch
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from benchmarks.hipsparselt.case import CHOICES, Case

Entry: TypeAlias = dict[str, Any]

_INCLUDE = re.compile(r"^include\s*:\s*(\S+).*$", re.MULTILINE)
_RANGE = re.compile(r"\s*(-?\d+)\s*\.\.\s*(-?\d+)\s*(?:\.\.\s*(-?\d+)\s*)?")
_FIELD_TYPES = {field.name: field.type for field in fields(Case)}
_CONVERTERS = {int: int, int | None: int, float: float, bool: bool}
_LEFTOVERS = {"flags", "fortran", "spmm_algo", "workspace_size"}
"""hipSPARSELt's files set these, but its own generator drops them."""


class DefinitionError(Exception):
    """A file cannot be read, or does not define cases."""


def load(path: Path) -> list[Case]:
    try:
        documents = [document for document in yaml.safe_load_all(_with_includes(path)) if document]
        if not all(isinstance(document, dict) for document in documents):
            raise ValueError("a document must be a mapping, with its cases under Tests")
        distinct = dict(itertools.chain.from_iterable(map(_keyed_cases, documents)))
    except RecursionError:
        raise DefinitionError(f"{path}: an include or an anchor leads back to itself") from None
    except (OSError, yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise DefinitionError(f"{path}: {error}") from None
    if not distinct:
        raise DefinitionError(f"{path}: it has no Tests")
    return list(distinct.values())


def _with_includes(path: Path) -> str:
    """Included files are pasted in as text, so that anchors cross files."""
    return _INCLUDE.sub(lambda line: _with_includes(path.parent / line[1]), path.read_text("utf-8"))


def _keyed_cases(document: Entry) -> Iterator[tuple[str, Case]]:
    """Each case, under a key that only its duplicates share."""
    merged = document.get("Dictionary lists to expand") or []
    unexpanded = document.get("Lists to not expand") or []
    declared = [item for entry in document.get("Datatypes") or [] for item in entry.items()]
    aliases = {name: meaning for name, meaning in declared if isinstance(meaning, str)} | {"default": "f32_r"}
    # These only steer hipSPARSELt itself, but cases that differ in them count as two.
    others = [name for argument in document.get("Arguments") or [] for name in argument if name not in _FIELD_TYPES]
    named: set[str] = set()
    for test in document.get("Tests") or []:
        for entry in _expanded((document.get("Defaults") or {}) | test, merged, unexpanded):
            if any(_is_known_bug(entry, bug) for bug in document.get("Known bugs") or []):
                entry["category"] = "known_bug"
            named.update(entry)
            case = _case(entry, aliases)
            values = [value for name, value in vars(case).items() if not name.startswith(("ld", "stride_"))]
            layouts = [matrix.strides for matrix in (case.a, case.b, case.c, case.d, case.gate)]
            yield repr((values, layouts, [entry.get(name) for name in others])), case
    # A misspelt option would else pass with no word that it was never tested.
    for name in sorted(named - {*_FIELD_TYPES, *others, *_LEFTOVERS}, key=str):
        logging.getLogger(__name__).warning("warning: %r is not a field of a case, and has no effect", name)


def _expanded(entry: Entry, merged: Sequence[str | Mapping[str, str]], unexpanded: Sequence[str]) -> Iterator[Entry]:
    """The lists of dictionaries come first, since a dictionary may bring lists and ranges of its own."""
    variants = _merged_variants(entry, merged)
    if variants is None:
        lists = {key: values for key in sorted(entry) if key not in unexpanded and (values := _values(entry[key]))}
        if not lists:
            yield entry
            return
        variants = [entry | dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    for variant in variants:
        yield from _expanded(variant, merged, unexpanded)


def _merged_variants(entry: Entry, merged: Sequence[str | Mapping[str, str]]) -> list[Entry] | None:
    """`entry` with each dictionary of its first list in `merged`, or None if it has no such list."""
    for name in merged:
        if not isinstance(name, str):
            ((key, partner),) = name.items()
            if isinstance(entry.get(key), dict):
                return [entry | {key: value, partner: paired} for value, paired in sorted(entry[key].items())]
        elif isinstance(items := entry.get(name), list | dict):
            rest = {key: value for key, value in entry.items() if key != name}
            return [rest | item for item in ([items] if isinstance(items, dict) else items)]
    return None


def _values(value: object) -> Sequence[object]:
    """The elements of a list or of an inclusive range `A..B[..step]`. Anything else has none."""
    if isinstance(value, str) and ".." in value and (match := _RANGE.fullmatch(value)):
        return range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))
    return value if isinstance(value, list) else ()


def _is_known_bug(entry: Entry, bug: Entry) -> bool:
    """A bug of named platforms leaves the category as it is."""
    conditions = {key: value for key, value in bug.items() if key not in ("category", "known_bug_platforms")}
    return not bug.get("known_bug_platforms") and all(
        fnmatch.fnmatchcase(entry[key], value) if key == "function" else entry.get(key) == value
        for key, value in conditions.items()
    )


def _case(entry: Entry, aliases: Mapping[str, str]) -> Case:
    values = {}
    for name, field_type in _FIELD_TYPES.items():
        if name in entry:
            try:
                value = _CONVERTERS.get(field_type, str)(entry[name])
            except (TypeError, ValueError, OverflowError):
                raise ValueError(f"{name} of the test {entry.get('name')!r} cannot be {entry[name]!r}") from None
            values[name] = value = aliases.get(value, value) if name.endswith("_type") else value
            if name in CHOICES and value not in CHOICES[name]:
                known = ", ".join(map(str, CHOICES[name]))
                raise ValueError(f"{name} of the test {entry.get('name')!r} is {value!r}; use one of {known}")
    if "function" not in values:
        raise ValueError(f"the test {entry.get('name')!r} has no function")
    return Case(**values)
