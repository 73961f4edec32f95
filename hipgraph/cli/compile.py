"""`hipgraph compile`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from hipgraph.backend import Options, load_backend
from hipgraph.cli import options, tensor_files, terminal
from hipgraph.errors import FormatError
from hipgraph.graph import load
from hipgraph.offline import CompiledKernel, OfflineBackend
from hipgraph.tensor import Tensor

_MANIFEST = "manifest.json"


def compile(
    file: options.GraphFile,
    arch: Annotated[str, typer.Option(metavar="A", help="A GPU target, such as gfx942, gfx90a:xnack- or sm_90a.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into. It is made if need be.")],
) -> None:
    """Write each kernel's source and binary, and a manifest of the launches. It needs no GPU."""
    graph = load(file)
    backend, keys = load_backend("nvidia" if arch.startswith("sm_") else "amd"), tensor_files.keys(graph)
    assert isinstance(backend, OfflineBackend)
    compiled = backend.compile_offline(graph._program, Options(), arch, keys)

    files: dict[str, bytes] = {}
    launches = []
    for number, kernel in enumerate(compiled.kernels, start=1):
        source, binary = (f"{number}_{kernel.entry}{suffix}" for suffix in (".hip", compiled.binary_suffix))
        files |= {source: kernel.source.encode(), binary: kernel.binary}
        launches.append(_launch(kernel, source, binary))
    manifest = {
        "arch": arch,
        "compiler": compiled.compiler,
        "inputs": {keys[tensor]: _tensor(tensor) for tensor in graph.inputs},
        "outputs": {keys[tensor]: _tensor(tensor) for tensor in graph.outputs},
        "workspace_size": compiled.workspace_size,
        "launches": launches,
    }
    _write(out, files | {_MANIFEST: f"{json.dumps(manifest, indent=2)}\n".encode()})

    terminal.say(f"compiled {terminal.counted(len(launches), 'kernel')} for {arch} with {compiled.compiler}")
    terminal.table(
        ("kernel", "grid", "block", "shared bytes", "registers", "scalar", "spills", "scratch bytes", "method"),
        map(_row, compiled.kernels),
    )
    terminal.say()
    terminal.say(f"wrote {out / _MANIFEST}")


def _tensor(tensor: Tensor) -> dict[str, Any]:
    layout = {} if tensor.is_runtime_scalar else {"dims": tensor.dims, "strides": tensor.strides}
    return {"data_type": str(tensor.data_type), **layout}


def _launch(kernel: CompiledKernel, source: str, binary: str) -> dict[str, Any]:
    return {
        "entry": kernel.entry,
        "source": source,
        "binary": binary,
        "method": kernel.method,
        "grid": [kernel.blocks, 1, 1],
        "block": [kernel.threads, 1, 1],
        "shared_memory": kernel.shared_memory,
        "usage": kernel.usage._asdict(),
        "arguments": kernel.arguments,
    }


def _row(kernel: CompiledKernel) -> tuple[object, ...]:
    usage = kernel.usage
    launch = kernel.blocks, kernel.threads, kernel.shared_memory + usage.static_shared_memory
    registers = usage.registers, usage.scalar_registers or "", usage.spills, usage.scratch_bytes
    return kernel.entry, *launch, *registers, kernel.method


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise FormatError(f"cannot write into {str(folder)!r}: {error.strerror}") from None
