"""A one-layer Llama with random weights. One plan decodes token after token, and updates its KV cache in place."""

import numpy as np

import hipgraph as hg

VOCABULARY, WIDTH, HIDDEN, CONTEXT = 512, 256, 688, 64
HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 32
CACHE_DIMS = (1, KV_HEADS, CONTEXT, HEAD_SIZE)

Arrays = dict[str, np.ndarray]


def random_weights() -> Arrays:
    random = np.random.default_rng(0)
    matrices = {
        "embedding": (VOCABULARY, WIDTH),
        "qkv": (WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE),
        "attention_out": (HEADS * HEAD_SIZE, WIDTH),
        "gate": (WIDTH, HIDDEN),
        "up": (WIDTH, HIDDEN),
        "down": (HIDDEN, WIDTH),
        "head": (WIDTH, VOCABULARY),
    }
    weights = {name: random.normal(0, dims[0] ** -0.5, dims) for name, dims in matrices.items()}
    weights |= {name: random.uniform(0.5, 1.5, WIDTH) for name in ("attention_norm", "mlp_norm", "final_norm")}
    return {name: array.astype(np.float32) for name, array in weights.items()}


def rotated(g: hg.Graph, x: hg.Tensor, position: hg.Tensor) -> hg.Tensor:
    """The rotary embedding: each pair of features, one from each half, turns by an angle of its own."""
    half = HEAD_SIZE // 2
    angles = position * g.pow(10000.0, g.arange(0, -1, -1 / half))
    cos, sin, first, second = g.cos(angles), g.sin(angles), x[..., :half], x[..., half:]
    return g.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


def build(weights: Arrays) -> hg.Graph:
    g = hg.Graph("llama_decode")
    w = {name: g.tensor_like(array, name=name) for name, array in weights.items()}
    token, position = (g.tensor([1], "int32", name=name) for name in ("token", "position"))
    keys, values = (g.tensor(CACHE_DIMS, name=name) for name in ("keys", "values"))

    x = g.gather(w["embedding"], token, axis=0)
    qkv = g.reshape(g.rmsnorm(x, w["attention_norm"]) @ w["qkv"], [1, -1, 1, HEAD_SIZE])
    q, k, v = qkv[:, :HEADS], qkv[:, HEADS:-KV_HEADS], qkv[:, -KV_HEADS:]
    keys = g.scatter(keys, position, rotated(g, k, position), axis=2)
    values = g.scatter(values, position, v, axis=2)
    attended = g.sdpa(rotated(g, q, position), keys, values, seq_len_kv=position + 1)
    x = x + g.reshape(attended, [1, -1]) @ w["attention_out"]

    normed = g.rmsnorm(x, w["mlp_norm"])
    x = x + (g.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]

    g.output(g.rmsnorm(x, w["final_norm"]) @ w["head"], name="logits")
    g.output(keys, name="next_keys")
    g.output(values, name="next_values")
    return g


def decode(plan: hg.Plan, tokens: list[int], count: int) -> tuple[list[int], np.ndarray]:
    """Continues `tokens` greedily until there are `count`. Gives them, and the logits that follow each."""
    tokens = list(tokens)
    keys, values = np.zeros(CACHE_DIMS, np.float32), np.zeros(CACHE_DIMS, np.float32)
    # Each cache is both an input and an output, so a step writes only its own row.
    caches = {"keys": keys, "next_keys": keys, "values": values, "next_values": values}
    logits = np.empty((count, 1, VOCABULARY), np.float32)
    for position in range(count):
        if position == len(tokens):
            tokens.append(int(logits[position - 1].argmax()))
        step = {"token": np.int32([tokens[position]]), "position": np.int32([position]), "logits": logits[position]}
        plan.execute(step | caches)
    return tokens, logits[:, 0]


def main() -> None:
    weights = random_weights()
    graph = build(weights)
    plan = graph.compile().bind(**weights)
    tokens, logits = decode(plan, [1, 17, 300], count=12)
    print(f"decoded on {plan.backend}: {tokens}")

    _, expected = decode(graph.compile("reference").bind(**weights), tokens, count=12)
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(f"largest error against the reference backend: {error:.1e} of the largest logit")
    assert error < 1e-5


if __name__ == "__main__":
    main()
