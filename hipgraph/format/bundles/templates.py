"""From a sweep's template and one of its cases to that case's graph, all as parsed JSON."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hipgraph.errors import FormatError
from hipgraph.format.json_reader import as_list, as_object

_PLACEHOLDER = re.compile(r"\$\{case\.([^{}]+)\}")
_OWN_TO_A_TENSOR = ("dims", "strides", "data_type")


def graph_of(template: Any, case: Mapping[str, Any]) -> dict[str, Any]:
    graph = as_object(template, "the template")
    values = as_object(case.get("values", {}), "its values")
    entries = _objects(values.get("tensors", []), "values.tensors")
    tensors = []
    for tensor in _objects(graph.pop("tensors", None), "the template's tensors"):
        uid = _filled(tensor.get("uid"), values)
        own = _with_uid(entries, uid, "values.tensors") or {}
        shared = {key: value for key, value in values.items() if key not in _OWN_TO_A_TENSOR}
        tensors.append(_filled(tensor, own, shared, place=f"the entry of uid {uid!r} in values.tensors"))
    for patch in _objects(case.get("tensor_patches", []), "tensor_patches"):
        _apply(patch, tensors)
    return {**_filled(graph, values), "tensors": tensors}


def _filled(template: Any, *scopes: Mapping[str, Any], place: str = "its values") -> Any:
    """A copy in which each placeholder has its value from the first scope that gives one."""
    if isinstance(template, dict):
        return {key: _filled(value, *scopes, place=place) for key, value in template.items()}
    if isinstance(template, list):
        return [_filled(item, *scopes, place=place) for item in template]
    if not isinstance(template, str) or not (placeholder := _PLACEHOLDER.fullmatch(template)):
        return template
    for scope in scopes:
        value: Any = scope
        for key in placeholder[1].split("."):
            if not isinstance(value, dict) or key not in value:
                break
            value = value[key]
        else:
            return value
    raise FormatError(f"the template has {template!r}, which is missing from {place}")


def _apply(patch: Mapping[str, Any], tensors: Sequence[dict[str, Any]]) -> None:
    if unknown := sorted(patch.keys() - {"uid", "set", "remove"}):
        raise FormatError(f"a tensor patch has uid, set and remove, got {unknown[0]!r}")
    tensor = _with_uid(tensors, patch.get("uid"), "the template")
    if tensor is None:
        raise FormatError(f"it patches the tensor {patch.get('uid')!r}, which the template does not list")
    tensor |= as_object(patch.get("set", {}), "a patch's set")
    for key in as_list(patch.get("remove", []), "a patch's remove"):
        if not isinstance(key, str):
            raise FormatError(f"a patch removes keys, got {key!r}")
        tensor.pop(key, None)


def _with_uid(entries: Sequence[dict[str, Any]], uid: Any, place: str) -> dict[str, Any] | None:
    matches = [entry for entry in entries if entry.get("uid") == uid]
    if len(matches) > 1:
        raise FormatError(f"{len(matches)} tensors of {place} have the uid {uid!r}")
    return matches[0] if matches else None


def _objects(value: Any, path: str) -> list[dict[str, Any]]:
    return [as_object(item, f"{path}[{index}]") for index, item in enumerate(as_list(value, path))]
