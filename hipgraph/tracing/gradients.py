"""The backward pass of a jit function, which is itself one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hipgraph.graph import Graph
from hipgraph.tensor import Tensor
from hipgraph.tracing import trees

if TYPE_CHECKING:
    from hipgraph.tracing.jit import Jit


def gradients(
    g: Graph, call: tuple[Jit, Any, Any], wanted: Sequence[int], cotangents: Sequence[Tensor | None]
) -> list[Tensor]:
    """Those of the call's `wanted` arrays. It computes again what it needs of the forward pass."""
    function, args, kwargs = call
    inputs, results = _tensors_in(call), _tensors_in(function._apply(g, args, kwargs))
    seeds = [(y, dy) for y, dy in zip(results, cotangents, strict=True) if dy is not None]
    sources = [inputs[index] for index in wanted]
    found = g.grad([y for y, _ in seeds], sources, [dy for _, dy in seeds])
    return [g.output(dx, data_type=x.data_type) for x, dx in zip(sources, found, strict=True)]


def _tensors_in(tree: object) -> list[Tensor]:
    leaves: list[Any] = []
    trees.flatten([tree], leaves)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
