"""`hipgraph run`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from hipgraph import agreement
from hipgraph.cli import options, tensor_files, terminal
from hipgraph.cli.inputs import gather_inputs
from hipgraph.errors import FormatError
from hipgraph.graph import load

_FAILED_CHECK = 1


def run(
    file: options.GraphFile,
    backend: options.Backend = "auto",
    inputs: options.Inputs = None,
    random_missing: options.RandomMissing = False,
    seed: options.Seed = 0,
    out: Annotated[Path | None, typer.Option(metavar="F", help="Write the outputs to this .safetensors file.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare every element with the reference.")] = False,
) -> None:
    """Run a graph and summarise its outputs."""
    if out and out.suffix.lower() in (".npy", ".npz"):
        raise FormatError(f"--out writes safetensors, so {str(out)!r} would mislead; end the name in .safetensors")
    graph = load(file)
    plan = graph.compile(backend)
    values = gather_inputs(graph, inputs or (), seed, random_missing)
    results = plan(*values)
    outputs = dict(zip(graph.outputs, results if isinstance(results, tuple) else [results], strict=True))

    keys = tensor_files.keys(graph)
    terminal.say(f"ran {terminal.counted(len(graph.nodes), 'node')} on {plan.backend}")
    terminal.table(
        ("output", "type", "dims", "min", "mean", "max", "not finite"),
        [(keys[tensor], tensor.data_type, list(tensor.dims), *_summary(array)) for tensor, array in outputs.items()],
    )
    if out or check:
        terminal.say()
    if out:
        tensor_files.write_safetensors(out, {keys[tensor]: array for tensor, array in outputs.items()})
        terminal.say(f"wrote {out}")
    if check:
        _conclude(agreement.report(graph, values, list(outputs.values())))


def _conclude(report: agreement.Report) -> None:
    for mismatch in report.mismatches:
        terminal.complain(f"check failed: {mismatch}")
    if report.mismatches:
        raise typer.Exit(_FAILED_CHECK)
    for weak_check in report.weak_checks:
        terminal.say(f"check inconclusive: {weak_check}")
    if report.weak_checks:
        terminal.say("no element is out of range, but ranges this wide say little; check the graph in smaller pieces")
    else:
        terminal.say("check passed: every output agrees with the reference")


def _summary(array: NDArray[Any]) -> tuple[str, ...]:
    """The least, mean and greatest of the finite elements, and how many others there are."""
    with np.errstate(all="ignore"):
        finite = array[np.isfinite(array)]
        figures = (finite.min(), finite.mean(dtype=np.float64), finite.max()) if finite.size else (np.nan,) * 3
    others = array.size - finite.size
    return (*(f"{float(figure):.6g}" for figure in figures), f"{others:,}" if others else "")
