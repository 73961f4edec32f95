"""Prints the table of range widths in docs/numerics.md: `python -m tests.numerics.range_widths`."""

import numpy as np
from ml_dtypes import bfloat16

from hipgraph.agreement import allowed
from tests.numerics.networks import mlp, network, residual


def half_width(function, dtype, layers):
    """The median over the output, as a share of its root mean square."""
    g, inputs = network(function, dtype, 1024, layers)
    (bounds,) = allowed(g, inputs)
    low, high, y = (x.astype(np.float64) for x in (bounds.low, bounds.high, g.compile("reference")(*inputs)))
    return np.median(high - low) / 2 / np.sqrt(np.mean(y**2))


if __name__ == "__main__":
    for function in (mlp, residual):
        for dtype in (np.float32, bfloat16):
            widths = (f"{half_width(function, dtype, layers):.2%}" for layers in (2, 4, 8, 16, 32))
            print(function.__name__, dtype.__name__, *widths, sep=" | ")
