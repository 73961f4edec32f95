"""A seeded sample of cases that covers every type, layout and option."""

import itertools
import math
import random
from collections.abc import Sequence

from benchmarks.hipsparselt.case import Case, Matrix

_LARGE = 256**3  # multiply-adds


def sample(cases: Sequence[Case], count: int, seed: int = 0) -> list[Case]:
    """`count` applicable cases, or more if it takes more to show every feature.

    Each next case shows the most features not yet seen, and then the most new pairs of features. Large cases come last.
    """
    pool = [case for case in cases if not case.why_not_applicable]
    random.Random(seed).shuffle(pool)
    pool.sort(key=_is_large)
    firsts = {found: index for index, found in reversed(list(enumerate(map(features, pool))))}
    unseen = {
        index: (set(found), set(itertools.combinations(sorted(found), 2)))
        for found, index in sorted(firsts.items(), key=lambda item: item[1])
    }

    def worth(index: int) -> tuple[bool, bool, int, int]:
        singles, pairs = unseen[index]
        return bool(singles), not _is_large(pool[index]), len(singles), len(pairs)

    chosen: dict[int, None] = {}
    while unseen:
        best = max(unseen, key=worth)
        singles, pairs = unseen.pop(best)
        if not singles and (not pairs or len(chosen) >= count):
            break
        chosen[best] = None
        for other_singles, other_pairs in unseen.values():
            other_singles -= singles
            other_pairs -= pairs
    rest = (index for index in range(len(pool)) if index not in chosen)
    return [pool[index] for index in (*chosen, *itertools.islice(rest, max(count - len(chosen), 0)))]


def features(case: Case) -> frozenset[str]:
    """What a pass of this case would show to work."""
    found = [case.function, f"{case.a_type} to {case.d_type}", f"sparse_b={case.sparse_b}", case.initialization]
    found += [f"trans={case.transA}{case.transB}", f"orderA={case.orderA}", f"orderB={case.orderB}"]
    if case.operation != "spmm":
        found += [f"prune_algo={case.prune_algo}", *_layout("w", case.b if case.sparse_b else case.a)]
        return frozenset(f"{case.operation}: {feature}" for feature in found)
    if not case.reads_product:
        return frozenset([f"alpha={case.alpha}"])
    if _activation_hides_product(case):
        return frozenset([f"constant {case.activation_type}"])
    found += [case.activation_type, f"alpha_vector={case.alpha_vector_scaling}", f"batched={case.batches > 1}"]
    found += [*_layout("a", case.a), *_layout("b", case.b), *_layout("d", case.d), f"orderD={case.orderD}"]
    found += ["beta=nan"] if math.isnan(case.beta) else [f"reads_c={case.reads_c}"]
    found += [*_layout("c", case.c), f"in_place={case.inEqualOut}"] if case.reads_c else []
    found += [*_layout("bias", case.bias), f"bias={case.bias_type}"] if case.bias_vector else ["no bias"]
    found += [*_layout("gate", case.gate), f"gate={case.gate.data_type}"] if case.gate_residual else ["no gate"]
    return frozenset(found)


def _activation_hides_product(case: Case) -> bool:
    first, second = case.activation_arg1, case.activation_arg2
    return {"gelu": first == 0, "tanh": first * second == 0, "clippedrelu": second <= 0}.get(
        case.activation_type, False
    )


def _layout(role: str, matrix: Matrix) -> list[str]:
    (batches, rows, columns), (batch_stride, *strides) = matrix.dims, matrix.strides
    ld, (lines, extent) = max(strides), ((rows, columns) if strides[1] == 1 else (columns, rows))
    traits = {
        "padded": ld > extent,
        "shared": batches > 1 and batch_stride == 0,
        "spaced": batches > 1 and batch_stride > lines * ld,
    }
    return [f"{role} {trait}" for trait, applies in traits.items() if applies]


def _is_large(case: Case) -> bool:
    return case.batches * case.M * case.N * case.K > _LARGE
