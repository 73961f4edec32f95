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
    first_difference: str = ""
    """From a golden tensor, in a few words."""


def judge(
    graph: Graph, values: Sequence[Any], outputs: Arrays, expected: Arrays, *, check: bool, tf32: bool = False
) -> Finding:
    """`expected` has the golden tensors, if there are any."""
    if not (check or expected):
        return Finding(Verdict.UNCHECKED, [])
    report = agreement.report(graph, values, list(outputs.values()), tf32=tf32)
    differing = golden.mismatches(graph, outputs, expected, report.bounds)
    failures = list(map(str, report.mismatches)) if check else []
    failures += [f"against the golden {each}; it {golden.difference(each)}" for each in differing]
    if failures:
        first = f"{differing[0].tensor.label} {golden.difference(differing[0])}" if differing else ""
        return Finding(Verdict.FAILED, failures, first)

    def weakness(weak: agreement.WeakCheck) -> str:
        if weak.tensor not in expected:
            return str(weak)
        gap = golden.largest_difference(outputs[weak.tensor], expected[weak.tensor])
        return f"{weak}; it differs from its golden tensor by up to {gap:.6g}"

    if weaknesses := [weakness(weak) for weak in report.weak_checks if check or weak.tensor in expected]:
        return Finding(Verdict.INCONCLUSIVE, weaknesses)
    reasons = ["every output agrees with the reference"] if check else []
    if expected:
        share = "every output" if len(expected) == len(outputs) else f"{len(expected)} of {len(outputs)} outputs"
        reasons.append(f"{share} matched its golden tensor")
    return Finding(Verdict.PASSED, reasons)
