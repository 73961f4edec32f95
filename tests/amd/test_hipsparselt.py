"""hipSPARSELt's cases and matrix transforms on emulated GPUs."""

import pytest

from tests.sparse.cases import hipsparselts_matmuls, our_matmuls, problems
from tests.tools import TESTS_ALL, sample
from tests.transforms import COVERING_TRANSFORMS

# The first has sparse instructions, and the second expands its tiles.
ARCHS = ("gfx942", "gfx1100")


def problems_on_amd(stand_in, cases):
    return problems(cases, "amd")


def check_on_amd(stand_in, transform):
    return transform.check("amd")


@pytest.mark.parametrize("arch", sample(ARCHS, usually=ARCHS[:1]))
def test_a_sample_of_our_cases(machine, arch):
    cases = our_matmuls()
    assert not machine(arch).run(problems_on_amd, cases if TESTS_ALL and arch == ARCHS[0] else cases[:1])


@pytest.mark.skipif(not TESTS_ALL, reason="set HIPGRAPH_TEST_ALL=1")
def test_a_sample_of_hipsparselts_cases(machine, shared):
    assert not machine(ARCHS[0]).run(problems_on_amd, hipsparselts_matmuls(shared))


@pytest.mark.parametrize("transform", sample(COVERING_TRANSFORMS, usually=COVERING_TRANSFORMS[8:9]), ids=str)
def test_a_transform(machine, transform):
    assert machine(ARCHS[0]).run(check_on_amd, transform) == (1, 0)
