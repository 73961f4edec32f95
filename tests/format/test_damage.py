"""Damaged data gives a FormatError or a checked graph, and never another exception."""

import json
import random
import struct

import flatbuffers
import pytest

import hipgraph as hg
from tests.format.samples import as_document, dense_layer, every_feature


def loads(data):
    """Whether `data` loads. What does must also save and load again."""
    try:
        saved = hg.Graph.deserialize(data).serialize()
    except hg.FormatError:
        return False
    assert hg.Graph.deserialize(saved).serialize() == saved
    return True


def test_every_truncation():
    binary, text = every_feature().serialize(), json.dumps(as_document(dense_layer()))
    # Only padding follows the zero byte that ends the last string.
    assert not any(loads(binary[:size]) for size in range(len(binary.rstrip(b"\0")) + 1))
    assert not any(loads(text[:size]) for size in range(len(text)))


def test_seeded_mutations_of_bytes():
    rng, original = random.Random(0), every_feature().serialize()
    words = [0, 1, 4, 8, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1]
    outcomes = set()
    for _ in range(600):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            if rng.random() < 0.5:
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            else:
                struct.pack_into("<I", data, rng.randrange(0, len(data), 4), rng.choice(words))
        outcomes.add(loads(data))
    assert outcomes == {True, False}


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_seeded_mutations_of_json_values():
    rng, original = random.Random(0), json.dumps(as_document(every_feature()))
    values = [None, True, 0, 1, 3, -1, 0.5, 1e300, 2**63, 10**400, "", "nan", "int8", "add", [], [0], [[1]], {}]
    outcomes = set()
    for _ in range(600):
        document = json.loads(original)
        container, key = rng.choice(list(places(document)))
        if rng.random() < 0.2:
            del container[key]
        else:
            container[key] = rng.choice(values)
        outcomes.add(loads(json.dumps(document)))
    assert outcomes == {True, False}


def damaged(offset, replacement):
    """The sample, overwritten at `offset` from the text of its name."""
    data = bytearray(dense_layer().serialize())
    start = data.index(b"layer") + offset
    data[start : start + len(replacement)] = replacement
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (damaged(5, b"!"), "Graph.name does not end in a zero byte"),
        (damaged(0, b"\xff"), "Graph.name is not UTF-8"),
        (damaged(-4, b"\xff\xff\xff\xff"), "Graph.name lies at bytes"),
        (bytes(16), "Graph points at itself"),
        (struct.pack("<I12x", 6), "not a multiple of 4"),
        (struct.pack("<IHHi", 8, 5, 4, 4), "a vtable of 5 bytes"),
        (struct.pack("<IHHi", 8, 4, 4, 100), "bytes -92 to -90"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_rule_of_the_verifier(data, message):
    with pytest.raises(hg.FormatError, match=message):
        hg.Graph.deserialize(data)


def test_shared_offsets_cannot_decode_to_far_more_than_the_buffer():
    builder = flatbuffers.Builder()
    name = builder.CreateString("n" * 20_000)
    builder.StartObject(2)
    builder.PrependUOffsetTRelativeSlot(1, name, 0)
    tensor = builder.EndObject()
    builder.StartVector(4, 5000, 4)
    for _ in range(5000):
        builder.PrependUOffsetTRelative(tensor)
    tensors = builder.EndVector()
    builder.StartObject(5)
    builder.PrependUOffsetTRelativeSlot(4, tensors, 0)
    builder.Finish(builder.EndObject())
    with pytest.raises(hg.FormatError, match="times its size"):
        hg.Graph.deserialize(builder.Output())
