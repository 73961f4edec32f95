"""The HIP backend's kernels for any target, with no GPU."""

from hipgraph.backend import Options, load_backend
from hipgraph_hip.explain import explain
from hipgraph_hip.target import Target


def build(graph, arch="sm_90a", **options):
    return load_backend("nvidia").build(graph._program, Options(**options), Target.named(arch))


def explained(graph, arch="sm_90a", **options):
    return explain(build(graph, arch, **options), arch)
