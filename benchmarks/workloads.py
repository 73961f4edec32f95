"""The GPU workloads: each as a hipgraph graph and as PyTorch code, with the ratios that it should reach."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

import hipgraph as hg


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple[int, ...]
    shapes: Callable[..., list[tuple[int, ...]]]
    """From the sizes to the inputs' shapes."""
    build: Callable[..., hg.Tensor]
    eager: Callable[..., torch.Tensor]
    first_bar: float
    tuned_bar: float
    cublaslt: Callable[..., torch.Tensor] | None = None
    """The same through one of cuBLASLt's own epilogues, if it has one for this."""
    is_plain_matmul: bool = False
    dtype: torch.dtype = torch.bfloat16


def linear(m, k, n):
    return [(m, k), (n, k)]


def biased(full_sized_inputs):
    return lambda m, k, n: [(m, k), (n, k), (n,), *[(m, n)] * full_sized_inputs]


def gemm(name, sizes, first_bar, tuned_bar, dtype=torch.bfloat16):
    build, eager = (lambda g, x, w: x @ w.T), functional.linear
    return Workload(name, sizes, linear, build, eager, first_bar, tuned_bar, is_plain_matmul=True, dtype=dtype)


WORKLOADS = [
    gemm("gemm_4k", (4096, 4096, 4096), 0.90, 0.98),
    gemm("gemm_8k", (8192, 8192, 8192), 0.90, 0.98),
    gemm("gemm_odd", (4099, 1023, 3001), 1.00, 2.00),
    gemm("gemm_fp32", (4096, 4096, 4096), 0.70, 0.90, torch.float32),
    Workload(
        "gemm_batched",
        (96, 512, 64, 512),
        lambda batch, m, k, n: [(batch, m, k), (batch, k, n)],
        lambda g, a, b: a @ b,
        torch.bmm,
        0.80,
        1.00,
        is_plain_matmul=True,
    ),
    gemm("decode", (16, 4096, 14336), 0.80, 1.02),
    Workload(
        "small_relu",
        (64, 128, 256),
        lambda m, k, n: [(m, k), (k, n)],
        lambda g, a, b: g.relu(a @ b),
        lambda a, b: (a @ b).relu(),
        1.00,
        1.30,
    ),
    Workload(
        "bias_gelu",
        (8192, 768, 3072),
        biased(0),
        lambda g, x, w, b: g.gelu(x @ w.T + b, "tanh"),
        lambda x, w, b: functional.gelu(functional.linear(x, w, b), approximate="tanh"),
        0.90,
        1.08,
        cublaslt=lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=True),
    ),
    Workload(
        "bias_residual",
        (8192, 3072, 768),
        biased(1),
        lambda g, x, w, b, r: x @ w.T + b + r,
        lambda x, w, b, r: functional.linear(x, w, b) + r,
        0.90,
        1.10,
    ),
    Workload(
        "gated_residual",
        (8192, 1024, 4096),
        biased(2),
        lambda g, x, w, b, u, r: g.sigmoid(x @ w.T + b) * u + r,
        lambda x, w, b, u, r: functional.linear(x, w, b).sigmoid() * u + r,
        1.10,
        1.45,
    ),
    Workload(
        "swiglu",
        (4096, 2048, 8192),
        lambda m, k, n: [(m, k), (n, k), (n, k)],
        lambda g, x, w, v: g.silu(x @ w.T) * (x @ v.T),
        lambda x, w, v: functional.silu(x @ w.T) * (x @ v.T),
        0.90,
        1.12,
    ),
    Workload(
        "pointwise",
        (16384, 4096),
        lambda m, n: [(m, n), (n,), (m, n)],
        lambda g, x, b, r: g.gelu(x + b, "tanh") * r,
        lambda x, b, r: functional.gelu(x + b, approximate="tanh") * r,
        0.95,
        1.00,
    ),
    Workload(
        "transform",
        (8192, 8192),
        lambda m, n: [(m, n), (n, m)],
        lambda g, a, b: 2 * a + 3 * b.T,
        lambda a, b: 2 * a + 3 * b.T,
        0.92,
        1.00,
    ),
]


def build_graph(workload: Workload, inputs: list[torch.Tensor]) -> hg.Graph:
    graph = hg.Graph(workload.name)
    graph.output(workload.build(graph, *map(graph.tensor_like, inputs)))
    return graph
