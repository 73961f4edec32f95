"""Attention's gradients on emulated GPUs: their numbers with each matrix instruction, and their real machine code."""

import os

import pytest

from hipgraph.backend import load_backend
from hipgraph_hip.cache import compile_all
from hipgraph_hip.runtime.amd_code_object import usage
from tests.attention_gradients import GRADIENTS, long_causal_gradients, with_ragged_gradients, with_second_tiles
from tests.attentions import disagreements
from tests.tools import sample

ARCHS = ("gfx942", "gfx1100", "gfx1201")


def agrees(_, name, matmul):
    os.environ["HIPGRAPH_MATMUL"] = matmul
    graph, inputs = GRADIENTS[name].make()
    plan = graph.compile("amd")
    assert GRADIENTS[name].explains in plan.explain()
    assert not disagreements(graph, inputs, plan)


CASES = [
    *((ARCHS[number % len(ARCHS)], name, "auto") for number, name in enumerate(GRADIENTS)),
    ("gfx942", "lengths", "no-matrix-cores"),
    ("gfx1201", "lengths", "auto"),
]


@pytest.mark.parametrize(("arch", "name", "matmul"), sample(CASES, usually=[("gfx942", "grouped_dropout", "auto")]))
def test_gradients_agree_with_the_reference(machine, arch, name, matmul):
    machine(arch).run(agrees, name, matmul)


def second_tiles_agree(_):
    graph, inputs = GRADIENTS["window"].make()
    assert not disagreements(graph, inputs, with_second_tiles(lambda: graph.compile("amd")))


def ragged_gradients_agree(_):
    graph, inputs = with_ragged_gradients()
    assert graph.outputs[1].ragged
    assert not disagreements(graph, inputs, graph.compile("amd"))


@pytest.mark.parametrize(
    "check", sample([second_tiles_agree, ragged_gradients_agree], usually=[ragged_gradients_agree])
)
def test_other_tiles_and_ragged_tensors(machine, check):
    machine("gfx942").run(check)


def default_kernels(_, head_size):
    plan, runtime = long_causal_gradients(head_size).compile("amd"), load_backend("amd").runtime
    binaries = compile_all(runtime.compiler(), runtime.gpu(None).target, [kernel.source for kernel in plan.kernels])
    return list(map(usage, binaries))


@pytest.mark.parametrize("head_size", sample([64, 128], usually=[128]))
@pytest.mark.parametrize("arch", sample(ARCHS, usually=["gfx1100"]))
def test_the_default_tiles_do_not_spill(machine, arch, head_size):
    assert [(used.spills, used.scratch_bytes) for used in machine(arch).run(default_kernels, head_size)] == [(0, 0)] * 4
