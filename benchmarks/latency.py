"""Times what a GPU call costs on the host, and the wait for a first result: `python -m benchmarks.latency`."""

import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time

import torch
from torch.nn import functional

import hipgraph as hg
from benchmarks.peers import with_cudnn
from benchmarks.workloads import BY_NAME, build_graph

CALLS = 3000
ROUNDS = 7


def random_inputs(shapes):
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]


def host_microseconds() -> dict[str, float]:
    """For relu(x W^T + b) at 64, 128, 256, which is too small to keep the GPU busy."""
    inputs = random_inputs([(64, 128), (256, 128), (256,)])
    graph = hg.Graph()
    x, w, b = map(graph.tensor_like, inputs)
    graph.output(graph.relu(x @ w.T + b))
    plan, kept = graph.compile(), []
    contestants = {
        "hipgraph": plan,
        "hipgraph, with a new output address each call": lambda *arrays: kept.append(plan(*arrays)),
        "eager": lambda x, w, b: functional.linear(x, w, b).relu(),
    }
    if importlib.util.find_spec("cudnn"):
        contestants["cuDNN frontend"] = with_cudnn(graph)
    samples = {name: [] for name in contestants}
    for _ in range(ROUNDS):
        for name, function in contestants.items():
            kept.clear()
            function(*inputs)
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                function(*inputs)
            torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def seconds_to_first_result() -> float:
    """From building the graph to having its result, in a process whose inputs are already on the GPU."""
    workload = BY_NAME["bias_gelu"]
    inputs = random_inputs(workload.shapes(*workload.sizes))
    torch.cuda.synchronize()
    start = time.perf_counter()
    build_graph(workload, inputs).compile()(*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name, microseconds in host_microseconds().items():
        print(f"host time, {name}: {microseconds:.1f} µs")
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a cache of its own, which would make the cold run warm.
        os.environ.update(HIPGRAPH_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")
        for state in ("cold", "from the disk cache"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"time to first result, {state}: {pool.apply(seconds_to_first_result) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
