"""What comparing a run with its golden tensors and with the reference comes to."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from hipgraph import agreement
from hipgraph.cli import golden
from hipgraph.cli.golden import Arrays
from hipgraph.graph import Graph

FAILED_CHECK = 1
BAD_INPUT = 2


class Verdict(enum.Enum):
    """From best to worst."""

    PASSED = "passed"
    UNCHECKED = "unchecked"
    INCONCLUSIVE = "inconclusive"
    FAILED = "failed"
    REFUSED = "refused"

    @property
    def exit_status(self) -> int:
        return {Verdict.FAILED: FAILED_CHECK, Verdict.REFUSED: BAD_INPUT}.get(self, 0)


class Finding(NamedTuple):
    verdict: Verdict
    reasons: Sequence[str]


def judge(graph: Graph, values: Sequence[Any], outputs: Arrays, expected: Arrays, *, check: bool) -> Finding:
    """`expected` has the golden tensors, if there are any."""
    report = agreement.report(graph, values, list(outputs.values())) if check else agreement.Report([], [])
    failures = list(map(str, report.mismatches))
    if expected:
        failures += [f"against the golden {each}" for each in golden.mismatches(graph, values, outputs, expected)]
    if failures:
        return Finding(Verdict.FAILED, failures)
    if report.weak_checks:
        return Finding(Verdict.INCONCLUSIVE, list(map(str, report.weak_checks)))

    reasons = ["every output agrees with the reference"] if check else []
    if expected:
        share = "every output" if len(expected) == len(outputs) else f"{len(expected)} of {len(outputs)} outputs"
        reasons.append(f"{share} matched its golden tensor")
    return Finding(Verdict.PASSED if reasons else Verdict.UNCHECKED, reasons)
