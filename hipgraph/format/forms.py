"""Telling from its content which form a graph is in, or what else the data is."""

import re

from hipgraph.errors import FormatError
from hipgraph.format import binary_reader, json_reader, schema
from hipgraph.format.schema import GRAPH, Record

_NOT_GRAPHS = {
    rb"\s*\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": "it looks like an ONNX model, and hipgraph reads hipDNN's graphs",
    rb"\x93NUMPY": "it is a NumPy array, not a graph",
    rb'(?s).{3}\0{5}\{"': "it is a safetensors file, which holds tensors and no graph",
    rb"PK\x03\x04": "it is a zip archive, such as a PyTorch checkpoint, not a graph",
    rb"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


def read(data: bytes) -> Record:
    for signature, problem in _NOT_GRAPHS.items():
        if re.match(signature, data):
            raise FormatError(problem)
    # A FlatBuffer starts with the offset of its root, a small uint32. No text has two zero bytes there.
    if data[2:4] != b"\0\0":
        return json_reader.read(data)
    if data[4:8] == b"HDGP":
        # The plan is for one of hipDNN's engines, and the graph is whole without it.
        data = bytes(binary_reader.read(data, schema.table("SerializedGraphAndPlan"))["graph_blob"])
        if not data:
            raise FormatError("it is an HDGP container with no graph in it")
    return binary_reader.read(data, GRAPH)
