"""The `torch.compile` backend: from what Dynamo captured to ATen graphs, forward and backward."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from hipgraph.errors import BackendError
from hipgraph.torch.compiled import CompiledGraph
from hipgraph.torch.decompositions import DECOMPOSITIONS
from hipgraph.torch.masks import replace_constant_masks
from hipgraph.torch.sizes import add_static_forms
from hipgraph.torch.substitutes import substitute

_OPTIONS = ("backend", "fuse", "autotune", "tf32")
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


def compile_captured(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are keywords of `Graph.compile`."""
    if mode not in _MODES:
        raise BackendError(f"hipgraph has no mode {mode!r}; use one of {', '.join(_MODES)}")
    keywords = {**_MODES[mode], **(options or {})}
    for unknown in keywords.keys() - _OPTIONS:
        raise BackendError(f"hipgraph has no option {unknown!r}; it takes {', '.join(_OPTIONS)}")

    def compile_aten(aten_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(CompiledGraph(aten_module, keywords))

    substitute(module)
    return aot_autograd(
        fw_compiler=compile_aten,
        decompositions=DECOMPOSITIONS,
        partition_fn=_forward_and_backward,
        keep_inference_input_mutations=True,
    )(module, example_inputs)


def _forward_and_backward(joint: fx.GraphModule, *arguments: Any, **keywords: Any) -> Any:
    """Once the two are apart, the backward graph cannot tell that a mask which it is handed is constant."""
    add_static_forms(joint.graph)
    replace_constant_masks(joint.graph)
    return min_cut_rematerialization_partition(joint, *arguments, **keywords)
