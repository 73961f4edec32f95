import os

import pytest

from tests.gpu.tools import OnGpu
from tests.random_graphs import check_case, random_case

SEEDS = int(os.environ.get("HIPGRAPH_TEST_SEEDS", "100"))


def run(backend, seed, scale=1, tf32=False, **options):
    case = random_case(seed, scale=scale)
    check_case(case, case.graph.compile(backend, tf32=tf32, **options), OnGpu(), tf32=tf32)


@pytest.mark.parametrize("seed", range(3 * SEEDS))
def test_small(backend, seed):
    run(backend, seed)


@pytest.mark.parametrize("seed", range(10_000, 10_000 + SEEDS))
def test_over_several_tiles(backend, seed):
    run(backend, seed, scale=8)


@pytest.mark.parametrize("seed", range(20_000, 20_000 + SEEDS // 4))
def test_node_by_node(backend, seed):
    run(backend, seed, fuse=False)


@pytest.mark.parametrize("matmul", ["portable", "no-matrix-cores"])
@pytest.mark.parametrize("seed", range(30_000, 30_000 + SEEDS // 2))
def test_the_loop_that_amd_runs(backend, monkeypatch, seed, matmul):
    monkeypatch.setenv("HIPGRAPH_MATMUL", matmul)
    run(backend, seed, scale=5, tf32=seed % 2 == 0)
