import pytest

from hipgraph.backend import load_backend
from hipgraph_hip.target import Target
from tests.experts import forward, gradient
from tests.hip.building import build


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("make", [forward, gradient])
def test_all_experts_take_one_launch_and_no_workspace(make, arch):
    built = build(make("bfloat16"), arch)
    assert (len(built.kernels), built.workspace_size) == (1, 0)


def test_the_forward_pass_is_on_the_hopper_loop():
    (kernel,) = build(forward("bfloat16")).kernels
    assert "Hopper" in kernel.method
    assert load_backend("nvidia").runtime.compiler().compile(kernel.source, Target.named("sm_90a"))
