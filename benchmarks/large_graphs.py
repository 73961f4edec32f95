"""Shapes of graph that can have any number of nodes. Each function gives one with about `count` of them."""

from collections.abc import Callable

import hipgraph as hg

_WIDTH = 64
_COSTLY_MODES = ("tanh_fwd", "gelu_fwd", "sin", "erf", "softplus_fwd", "swish_fwd", "tan")


def _start() -> tuple[hg.Graph, hg.Tensor]:
    g = hg.Graph(io_data_type="float16")
    return g, g.tensor([_WIDTH, _WIDTH])


def _chained(g: hg.Graph, x: hg.Tensor, count: int) -> hg.Tensor:
    for step in range(count):
        x = g.pointwise(x, mode=_COSTLY_MODES[step % len(_COSTLY_MODES)])
    return x


def pointwise_chain(count: int) -> hg.Graph:
    g, x = _start()
    g.output(_chained(g, x, count))
    return g


def view_chain(count: int) -> hg.Graph:
    """Views of an input, then of a matmul's result, then of a pointwise node's, which another matmul reads."""
    g, w = _start()
    x = w
    for use in (lambda x: x @ w, lambda x: g.relu(x) + w, lambda x: x @ w):
        for _ in range(count // 9):
            x = g.reshape(g.reshape(x, [8, 8, _WIDTH]), [_WIDTH, _WIDTH]).T
        x = use(x)
    g.output(x)
    return g


def wide(count: int) -> hg.Graph:
    """Every output has an input of its own, and they all share another."""
    g, shared = _start()
    for _ in range(count // 2):
        g.output(g.relu(g.tensor(shared.dims) + shared))
    return g


def layers(count: int) -> hg.Graph:
    g, x = _start()
    for _ in range(count // 5):
        w, scale = g.tensor([_WIDTH, _WIDTH]), g.tensor([1, _WIDTH])
        x = x + g.relu(g.rmsnorm(x, scale) @ w)
    g.output(x)
    return g


def many_consumers(count: int) -> hg.Graph:
    """One tensor feeds every matmul, and their results all stay alive until the last is there."""
    g, x = _start()
    shared = g.relu(x)
    total, *others = reversed([shared @ x for _ in range(count // 3)])
    for other in others:
        total = total + other
    g.output(total)
    return g


def copied_reshapes(count: int) -> hg.Graph:
    """No strides can express any of its reshapes."""
    g = hg.Graph()
    x = g.tensor([6, 4])
    for _ in range(count // 3):
        x = g.relu(g.reshape(x.T, [6, 4]))
    g.output(x)
    return g


def gradient(count: int) -> hg.Graph:
    g, x = _start()
    scale, y = g.tensor([1, _WIDTH]), x
    for _ in range(count // 30):
        y = g.rmsnorm(_chained(g, y, 10), scale)
    (dx,) = g.grad(y, [x], g.tensor(x.dims))
    g.output(dx)
    return g


SHAPES: dict[str, Callable[[int], hg.Graph]] = {
    shape.__name__: shape
    for shape in (pointwise_chain, view_chain, wide, layers, many_consumers, copied_reshapes, gradient)
}
