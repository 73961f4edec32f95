"""A transformer block as a function of arrays, run at several sequence lengths with no cache key in sight."""

import numpy as np

import hipgraph as hg

WIDTH, HEADS = 64, 4

random = np.random.default_rng(0)
dims = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
weights = {name: random.normal(0, shape[0] ** -0.5, shape).astype(np.float32) for name, shape in dims.items()}
weights["norm"] = np.ones(WIDTH, np.float32)


@hg.jit
def block(g, x, w, *, heads):
    length, width = x.dims
    print(f"building a graph for {length} tokens")
    qkv = g.permute(g.reshape(g.rmsnorm(x, w["norm"]) @ w["qkv"], (length, 3, heads, -1)), (1, 2, 0, 3))
    attended = g.sdpa(qkv[:1], qkv[1:2], qkv[2:], causal=True)
    x = x + g.reshape(g.permute(attended, (0, 2, 1, 3)), (length, width)) @ w["out"]
    return x + g.relu(g.rmsnorm(x, w["norm"]) @ w["up"]) @ w["down"]


def in_numpy(x, w):
    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w["norm"]

    q, k, v = (norm(x) @ w["qkv"]).reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
    scores = np.tril(np.exp(q @ k.mT / np.sqrt(WIDTH / HEADS)))
    x = x + (scores / scores.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(x.shape) @ w["out"]
    return x + np.maximum(norm(x) @ w["up"], 0) @ w["down"]


for length in (5, 40, 5):  # the third call finds the first one's plan
    x = random.standard_normal((length, WIDTH), np.float32)
    y, expected = block(x, weights, heads=HEADS), in_numpy(x.astype(np.float64), weights)
    error = np.abs(y - expected).max() / np.abs(expected).max()
    print(f"{length} tokens: largest error against NumPy is {error:.1e} of the largest value")
    assert error < 1e-5
