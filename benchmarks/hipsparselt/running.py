"""Running one case, whatever its function."""

import time
from typing import Literal, NamedTuple

import hipgraph as hg
from benchmarks.hipsparselt import pruning, spmm
from benchmarks.hipsparselt.case import Case
from benchmarks.hipsparselt.checks import Failure

_CHECKS = {"spmm": spmm.check, "prune": pruning.check_prune, "compress": pruning.check_compress}


class Outcome(NamedTuple):
    status: Literal["passed", "failed", "skipped"]
    reason: str = ""
    microseconds: float | None = None
    gflops: float | None = None
    """Counted as for a dense product."""


def run(case: Case, backend: str, *, is_timed: bool = False) -> Outcome:
    if reason := case.why_not_applicable:
        return Outcome("skipped", f"not applicable: {reason}")
    if case.operation not in _CHECKS:
        return Outcome("failed", f"the function {case.function!r} is unknown")
    try:
        repeat = _CHECKS[case.operation](case, backend)
    except (Failure, hg.HipGraphError, MemoryError) as error:
        return Outcome("failed", str(error))
    if not is_timed:
        return Outcome("passed")
    repeat(case.cold_iters)
    count, start = max(case.iters, 1), time.perf_counter()
    repeat(count)
    seconds = (time.perf_counter() - start) / count
    has_product = case.operation == "spmm" and case.reads_product
    gflops = round(2 * case.batches * case.M * case.N * case.K / seconds / 1e9, 3) if has_product else None
    return Outcome("passed", "", round(seconds * 1e6, 2), gflops)
