"""Matmul graphs that between them reach every part of both loops."""

import hipgraph as hg
from hipgraph_hip.schedule.scheduler import Scheduler

LAYOUTS = ["nn", "nt", "tn", "tt"]


def operands(g, m, k, n, data_type, layout="nt", batch=()):
    """A "t" in `layout` stores that operand transposed."""

    def matrix(rows, columns, order):
        if order == "t":
            return g.tensor([*batch, columns, rows], data_type).mT
        return g.tensor([*batch, rows, columns], data_type)

    return matrix(m, k, layout[0]), matrix(k, n, layout[1])


def plain(m, k, n, data_type, layout="nt", batch=(), **options):
    g = hg.Graph()
    g.output(g.matmul(*operands(g, m, k, n, data_type, layout, batch), **options))
    return g


def gated(m, k, n, data_type, layout="nt", batch=()):
    """Two full-sized inputs and a bias, then two outputs of different types."""
    g = hg.Graph()
    a, b = operands(g, m, k, n, data_type, layout, batch)
    gate = g.sigmoid(a @ b * k**-0.5 + g.tensor([n], "float32"))
    g.output(gate * g.tensor([*batch, m, n], data_type) + g.tensor([m, n], data_type))
    g.output(gate, data_type="float32")
    return g


def each_candidate(monkeypatch, compile_plan):
    """A plan for each kernel that the scheduler offers for a graph of one group."""
    offer, counts = Scheduler.candidates, []

    def offer_next(scheduler, group):
        candidates = offer(scheduler, group)
        counts.append(len(candidates))
        return candidates[len(counts) - 1 :]

    monkeypatch.setattr(Scheduler, "candidates", offer_next)
    while not counts or len(counts) < counts[0]:
        yield compile_plan()
