import pytest

import hipgraph as hg
from hipgraph.backend import load_backend
from hipgraph_hip.target import Target
from tests.hip.building import build
from tests.matmuls import swiglu


def test_swiglu_is_one_kernel_on_hopper():
    built = build(swiglu(512, 256, 384, "bfloat16"))
    assert (len(built.kernels), built.workspace_size) == (1, 0)
    assert load_backend("nvidia").runtime.compiler().compile(built.kernels[0].source, Target.named("sm_90a"))


def test_twins_share_the_cast_of_a_norm():
    g = hg.Graph()
    x = g.rmsnorm(g.tensor([4, 128, 256], "bfloat16"), g.tensor([256], "bfloat16"))
    w, v = (g.tensor([384, 256], "bfloat16").T for _ in range(2))
    g.output(g.silu(x @ w) * (x @ v))
    built = build(g)
    assert (len(built.kernels), built.workspace_size) == (2, 2 * x.element_count)


@pytest.mark.parametrize(("arch", "data_type"), [("gfx942", "bfloat16"), ("sm_90a", "float32")])
def test_the_portable_loop_takes_one_product(arch, data_type):
    assert len(build(swiglu(512, 256, 384, data_type), arch).kernels) == 2


@pytest.mark.parametrize(
    "second", [lambda x, y, w, v: y @ v, lambda x, y, w, v: x @ v.T, lambda x, y, w, v: x @ (x @ w)]
)
def test_matmuls_that_differ_in_more_than_where_b_is_are_not_twins(second):
    g = hg.Graph()
    x, y, w, v = (g.tensor([256, 256], "bfloat16") for _ in range(4))
    g.output(x @ w * second(x, y, w, v))
    assert all(group.product_count == 1 for group in build(g).groups)
