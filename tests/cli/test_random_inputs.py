import numpy as np
import pytest

import hipgraph as hg
from hipgraph.cli.inputs import gather_inputs


def drawn(graph):
    return gather_inputs(graph, [], seed=0, random_missing=False)


@pytest.mark.parametrize("mode", hg.PointwiseMode, ids=str)
def test_every_mode_gives_finite_results(mode):
    g = hg.Graph(io_data_type="float16")
    g.pointwise(*(g.tensor([500]) for _ in range(mode.arity)), mode=mode, axis=0 if mode is hg.GEN_INDEX else None)
    assert np.isfinite(g.compile("cpu")(*drawn(g))).all()


def test_a_need_to_be_positive_reaches_the_inputs_and_no_further():
    g = hg.Graph()
    a, b, c, free = (g.tensor([16, 16]) for _ in range(4))
    g.pointwise(a @ b.T + c * g.pointwise(free, mode=hg.EXP), mode=hg.LOG)
    assert [array.min() > 0 for array in drawn(g)] == [True, True, True, False]


def test_integer_divisors_masks_and_scalars():
    g = hg.Graph()
    a, divisor, mask = g.tensor([200], "int8"), g.tensor([200], "int32"), g.tensor([200])
    g.pointwise(a / divisor, g.scalar("float32"), mask, mode=hg.BINARY_SELECT)
    a, divisor, mask, scalar = drawn(g)
    assert a.min() < 0 < divisor.min()
    assert set(mask) == {0, 1}
    assert 0.5 <= scalar <= 1.5


def test_a_deep_chain_of_matmuls_stays_near_one():
    g = hg.Graph(io_data_type="float16")
    x = g.tensor([8, 128])
    for _ in range(10):
        x = x @ g.tensor([128, 128]).T
    assert 0.2 < g.compile("cpu")(*drawn(g)).astype(np.float32).std() < 2


def test_indices_are_in_range_and_norms_and_products_stay_finite():
    g = hg.Graph()
    indices = g.tensor([2000], "int8")
    rows = g.gather(g.tensor([300, 8]), indices, axis=0)
    g.batchnorm_inference_variance_ext(rows, *(g.tensor([8]) for _ in range(4)), epsilon=g.tensor([1]))
    g.reduction(g.tensor([4, 5000]), mode="mul", axes=1)
    arrays = drawn(g)
    assert (arrays[0].min(), arrays[0].max()) == (0, 127)
    normalised, products = g.compile("cpu")(*arrays)
    assert np.isfinite(normalised).all()
    assert ((products > 0.1) & (products < 10)).all()
