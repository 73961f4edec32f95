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
from benchmarks.workloads import WORKLOADS, Workload, build_graph

NEARBY = 0.25
MOST_ALIGNMENT = 64


def check(workload: Workload, graph: hg.Graph, plan: hg.Plan, inputs: list[torch.Tensor]) -> None:
    """Every element of a poisoned output must be within a rounding of float64, plus the noise of its sum."""
    exact = workload.eager(*(array.double() for array in inputs))
    result = torch.full(exact.shape, math.nan, dtype=workload.dtype, device="cuda")
    plan.execute({**dict(zip(graph.inputs, inputs, strict=True)), graph.outputs[0]: result})
    noise = 1e-5 if workload.dtype is torch.float32 else 1e-3
    allowed = torch.finfo(workload.dtype).eps * exact.abs() + noise * 2 * exact.std()
    wrong = int((~((result - exact).abs() <= allowed)).sum())
    if wrong:
        raise SystemExit(f"{workload.name}: {wrong:,} elements are wrong\n{plan.explain()}")


def nearby(sizes: tuple[int, ...], numbers: random.Random) -> tuple[int, ...]:
    """Other sizes of the same alignment."""

    def near(size: int) -> int:
        choices = range(math.ceil(size * (1 - NEARBY)), int(size * (1 + NEARBY)) + 1)
        return numbers.choice([n for n in choices if math.gcd(n, MOST_ALIGNMENT) == math.gcd(size, MOST_ALIGNMENT)])

    return tuple(map(near, sizes))


def measure(workload: Workload, sizes: tuple[int, ...], options: argparse.Namespace) -> list[str]:
    sets = input_sets(workload.shapes(*sizes), workload.dtype)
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

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Workload | Sizes | hipgraph µs | Peers µs | Ratio | Targets | Workspace MB |\n" + "|---" * 7 + "|")
    for name in options.workloads or by_name:
        workload, numbers = by_name[name], random.Random(name)
        for sizes in [nearby(workload.sizes, numbers) for _ in range(options.nearby)] or [workload.sizes]:
            print(f"| {' | '.join(measure(workload, sizes, options))} |", flush=True)


if __name__ == "__main__":
    main()
