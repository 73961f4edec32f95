"""Build relu(a @ b), save it, then load and run it in another process. It uses a GPU if there is one.

With the path of a saved graph, this script is that other process.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import hipgraph as hg

M, K, N = 256, 512, 384


def build() -> hg.Graph:
    g = hg.Graph("matmul_relu")
    a = g.tensor([M, K], hg.DataType.HALF, name="a")
    b = g.tensor([K, N], hg.DataType.HALF, name="b")
    y = g.pointwise(g.matmul(a, b), mode=hg.PointwiseMode.RELU_FWD)
    g.output(y, name="y")
    return g


def replay(path: str) -> None:
    plan = hg.load(path).compile()

    random = np.random.default_rng(0)
    a = random.standard_normal((M, K)).astype(np.float16)
    b = random.standard_normal((K, N)).astype(np.float16)
    y = plan(a=a, b=b)

    expected = np.maximum(a.astype(np.float64) @ b.astype(np.float64), 0)
    error = np.abs(y - expected).max() / expected.max()
    print(f"ran it in another process, on the {plan.backend} backend")
    print(f"largest error against NumPy: {error:.1e} of the largest value")
    assert error < np.finfo(np.float16).eps


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "matmul_relu.hgraph"
        build().save(path)
        print(f"saved relu(a @ b) in {path.stat().st_size} bytes", flush=True)
        subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        replay(sys.argv[1])
    else:
        main()
