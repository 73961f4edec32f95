"""What the converted graphs become on a GPU. They are only scheduled here, for an H100."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from hipgraph.arrays.torch_arrays import KIND
from hipgraph.backend import DeviceExecutable
from hipgraph.data_types import DataType
from hipgraph.plan import Plan
from hipgraph.torch import Report
from hipgraph.torch.converters.builder import Builder
from hipgraph.torch.direct import launching_directly
from tests.hip.building import build
from tests.tools import sample
from tests.torch_backend.models import padded_tokens, tiny
from tests.torch_backend.tools import compiled, numbers


@pytest.fixture
def graphs(monkeypatch):
    made, original = [], Builder.compile
    monkeypatch.setattr(Builder, "compile", lambda graph, **options: made.append(graph) or original(graph, **options))
    return made


def stored_types(graph, least_elements):
    arrays = [store.array for group in build(graph).groups for store in group.stores]
    return {array.data_type for array in arrays if torch.Size(array.dims).numel() >= least_elements}


@pytest.mark.parametrize("name", sample(["gpt2", "llama"], usually=[]))
@torch.no_grad()
def test_a_decoder_keeps_16_bits_between_kernels_and_makes_no_mask(name, graphs):
    model, tokens = tiny(name).bfloat16(), padded_tokens()["input_ids"]
    with Report() as report:
        compiled(model)(tokens, use_cache=False)
    (graph,) = graphs
    assert stored_types(graph, tokens.numel() * model.config.hidden_size) == {DataType.BFLOAT16}
    (attention,) = [node for node in graph.nodes if node.op.title == "sdpa"]
    assert "attn_mask" not in attention.inputs, report
    assert attention.inputs["k"].dims[1] == getattr(model.config, "num_key_value_heads", 4)


def test_widened_logits_reach_softmax_in_16_bits(graphs):
    def function(x, w):
        return F.log_softmax((x @ w).float().view(-1, 64), -1)[:, 0].sum()

    compiled(function)(numbers(2, 8, 16).bfloat16(), numbers(16, 64).bfloat16())
    assert [store.array.data_type for store in build(graphs[0]).groups[0].stores] == [DataType.BFLOAT16]


def test_a_direct_launch_passes_each_address_in_its_slot(monkeypatch):
    g = Builder()
    cache, new = g.tensor([4, 4]), g.tensor([1, 4])
    updated = g.output(g.scatter(cache, g.arange(1), new, axis=0))
    g.output(new * 2)
    executable = mock.Mock(DeviceExecutable, device=mock.Mock())
    launcher = executable.specialize.return_value
    launcher.workspace_size = 0
    monkeypatch.setattr(KIND, "current_stream", lambda ordinal: 7)
    arrays, result, checked = [numbers(4, 4), numbers(1, 4)], numbers(1, 4), mock.Mock()
    plan = Plan("nvidia", g._program, executable)
    launch = launching_directly(plan, [(4, 1), (4, 1)], lambda: [result], {updated: 0}, checked)

    assert launch(*arrays)[0] is result
    assert executable.specialize.call_args.args[1] == [(updated, cache)]
    launch(arrays[0].T, arrays[1])
    launch(arrays[0], numbers(5)[None, 1:].view(1, 4))
    launcher.assert_called_once_with((*(x.data_ptr() for x in (*arrays, arrays[0], result)), 0), 7)
    assert checked.call_count == 2
