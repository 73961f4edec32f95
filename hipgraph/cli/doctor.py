"""`hipgraph doctor`."""

import os
import platform
from importlib import metadata
from typing import Annotated

import typer

from hipgraph.backend import GPU_BACKENDS, installed_backends, load_backend
from hipgraph.cli import self_test as conformance
from hipgraph.cli import terminal
from hipgraph.cli.verdicts import FAILED_CHECK
from hipgraph.errors import BackendError
from hipgraph.ops import Convolution, Matmul, Sdpa

_ON_MATRIX_CORES = (Matmul, Convolution, Sdpa)
_PACKAGES = ("hipgraph", "numpy", "hip-python", "cuda-bindings", "nvidia-cuda-nvrtc", "torch")
_SETTINGS = ("HIPGRAPH_", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "HSA_OVERRIDE_")


def doctor(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Compare small graphs on the GPU with the reference.")
    ] = False,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this backend. It is an error if it cannot run.")
    ] = None,
) -> None:
    """Say which backends work here, and how to get the others. The report suits a bug report."""
    _describe_system()
    terminal.say()
    if backend:
        terminal.say(f"{backend}: works: {load_backend(backend).describe()}")
        tested = [backend]
    else:
        tested = [name for name in sorted(installed_backends()) if _works(name) and name in GPU_BACKENDS]
    if not self_test:
        return
    if not tested:
        raise BackendError("--self-test needs a GPU that works; to test another backend, name it with --backend")
    passes = [_passes_self_test(name) for name in tested]
    if not all(passes):
        raise typer.Exit(FAILED_CHECK)


def _describe_system() -> None:
    versions = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    terminal.say(", ".join(f"{name} {version}" for name, version in versions.items()))
    terminal.say(f"Python {platform.python_version()} on {platform.platform()}")
    for name in sorted(name for name in os.environ if name.startswith(_SETTINGS)):
        terminal.say(f"{name}={os.environ[name]}")


def _works(name: str) -> bool:
    try:
        terminal.say(f"{name}: works: {load_backend(name).describe()}")
    except BackendError as error:
        terminal.say(f"{name}: unavailable: {error}")
        return False
    return True


def _passes_self_test(backend: str) -> bool:
    terminal.say()
    terminal.say(f"self-test on {backend}")
    graphs, failed = list(conformance.graphs()), []
    for graph in graphs:
        problems = conformance.problems(graph, backend)
        terminal.say(f"  {'FAILED' if problems else 'ok':6}  {graph.name}")
        for problem in problems:
            terminal.say(f"          {problem}")
        if problems:
            failed.append(graph)
    terminal.say(f"{len(graphs) - len(failed)} of {len(graphs)} agree with the reference")
    if backend in GPU_BACKENDS and any(
        isinstance(node.op, _ON_MATRIX_CORES) for graph in failed for node in graph.nodes
    ):
        terminal.say("Set HIPGRAPH_MATMUL=no-matrix-cores to multiply without the matrix cores, and test again.")
    return not failed
