"""A bfloat16 MLP with a scaled residual: its weights are bound once, and its scale changes with no recompile."""

import numpy as np
from ml_dtypes import bfloat16

import hipgraph as hg

TOKENS, WIDTH, HIDDEN = 128, 256, 1024

random = np.random.default_rng(0)
weights = {
    "up": random.normal(0, WIDTH**-0.5, (WIDTH, HIDDEN)).astype(bfloat16),
    "up_bias": random.normal(0, 0.1, HIDDEN).astype(np.float32),
    "down": random.normal(0, HIDDEN**-0.5, (HIDDEN, WIDTH)).astype(bfloat16),
}

g = hg.Graph("mlp")
x = g.tensor([TOKENS, WIDTH], "bfloat16", name="x")
alpha = g.scalar("float32", name="alpha")
up, up_bias, down = (g.tensor_like(array, name=name) for name, array in weights.items())
g.output(x + alpha * (g.silu(x @ up + up_bias) @ down), name="y")

plan = g.compile().bind(**weights)  # on a GPU, the weights stay there
print(plan.explain())


def in_numpy(x: np.ndarray, alpha: float) -> np.ndarray:
    x, up, up_bias, down = (array.astype(np.float64) for array in (x, *weights.values()))
    hidden = x @ up + up_bias
    return x + alpha * (hidden / (1 + np.exp(-hidden)) @ down)


activations = random.standard_normal((TOKENS, WIDTH)).astype(bfloat16)
for scale in (0.5, 2.0):
    y, expected = plan(x=activations, alpha=scale), in_numpy(activations, scale)
    error = np.abs(y.astype(np.float64) - expected).max() / np.abs(expected).max()
    print(f"alpha = {scale} on {plan.backend}: largest error against NumPy is {error:.1e} of the largest value")
    assert error < 2**-7  # one step of bfloat16
