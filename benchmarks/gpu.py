"""Times hipgraph's kernels beside its peers' on a GPU: `python -m benchmarks.gpu [WORKLOAD]...`.

A ratio is the fastest peer's time divided by hipgraph's, so above 1 hipgraph is faster.
"""

import argparse
import math
import random

import torch

import hipgraph as hg
from benchmarks.peers import peers
from benchmarks.timing import input_sets, microseconds
from benchmarks.workloads import WORKLOADS, Workload, as_tuple, build_graph

SUM_NOISE = {torch.float32: 2e-5, torch.bfloat16: 2e-3}
NEARBY = 0.25
MOST_ALIGNMENT = 64


def poison(result: torch.Tensor) -> float:
    return math.nan if result.is_floating_point() else torch.iinfo(result.dtype).min


def check(workload: Workload, graph: hg.Graph, plan: hg.Plan, inputs: list[torch.Tensor]) -> None:
    """Every element of a poisoned output must be within a rounding of a wider type's, plus the noise of its sum."""
    results = [torch.empty_like(result).fill_(poison(result)) for result in as_tuple(plan(*inputs))]
    plan.execute(dict(zip((*graph.inputs, *graph.outputs), (*inputs, *results), strict=True)))
    has_attention = any(node.op.title == "sdpa" for node in graph.nodes)
    # In float64, PyTorch would hold all of attention's scores at once.
    wide = torch.float32 if has_attention else torch.float64
    epsilon = torch.finfo(workload.dtype).eps
    for result, exact in zip(results, as_tuple(workload.eager(*(x.to(wide) for x in inputs))), strict=True):
        # Attention rounds its probabilities, so each row has noise at the scale of its own largest value.
        noise = (
            epsilon * exact.abs().amax(-1, keepdim=True) if has_attention else SUM_NOISE[workload.dtype] * exact.std()
        )
        tolerance = epsilon * exact.abs() + noise if result.is_floating_point() else 0
        wrong = int((~((result - exact).abs() <= tolerance)).sum())
        if wrong:
            raise SystemExit(f"{workload.name}: {wrong:,} elements are wrong\n{plan.explain()}")


def nearby(workload: Workload, numbers: random.Random) -> tuple[int, ...]:
    """Other sizes of the same alignment."""

    def near(size: int) -> int:
        choices = range(math.ceil(size * (1 - NEARBY)), int(size * (1 + NEARBY)) + 1)
        return numbers.choice([n for n in choices if math.gcd(n, MOST_ALIGNMENT) == math.gcd(size, MOST_ALIGNMENT)])

    free = len(workload.sizes) - workload.fixed_sizes
    return (*map(near, workload.sizes[:free]), *workload.sizes[free:])


def measure(workload: Workload, sizes: tuple[int, ...], options: argparse.Namespace) -> list[str]:
    sets = input_sets(lambda: workload.random_inputs(sizes))
    graph = build_graph(workload, sets[0])
    plan = graph.compile(options.backend, autotune=options.autotune)
    check(workload, graph, plan, sets[0])
    times = microseconds({"hipgraph": plan, **peers(workload, graph, with_inductor=options.inductor)}, sets)
    ours = times.pop("hipgraph")
    ranked = sorted(times, key=times.get)
    return [
        workload.name,
        ", ".join(map(str, sizes)),
        f"{ours:.1f}",
        ", ".join(f"{name} {times[name]:.1f}" for name in ranked),
        f"{times[ranked[0]] / ours:.2f}",
        f"{workload.first_bar:.2f}, {workload.tuned_bar:.2f}",
        f"{plan.workspace_size / 1e6:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(each.name for each in WORKLOADS)}")
    parser.add_argument("--backend", default="amd" if torch.version.hip else "nvidia")
    parser.add_argument("--autotune", action="store_true")
    parser.add_argument("--inductor", action="store_true", help="add Inductor, which tunes for up to 40 s a workload")
    parser.add_argument("--nearby", type=int, default=0, metavar="N", help="time N random shapes near each instead")
    options = parser.parse_args()
    by_name = {workload.name: workload for workload in WORKLOADS}
    if unknown := set(options.workloads) - by_name.keys():
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Workload | Sizes | hipgraph µs | Peers µs | Ratio | Targets | Workspace MB |\n" + "|---" * 7 + "|")
    for name in options.workloads or by_name:
        workload, numbers = by_name[name], random.Random(name)
        for sizes in [nearby(workload, numbers) for _ in range(options.nearby)] or [workload.sizes]:
            print(f"| {' | '.join(measure(workload, sizes, options))} |", flush=True)


if __name__ == "__main__":
    main()
