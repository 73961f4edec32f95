"""Record two graphs on this machine's best backend, replay them on the CPU, and see a damaged recording fail."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import hipgraph as hg

random = np.random.default_rng(0)
x, w = random.standard_normal((2, 32, 32), np.float32)


def model(x):
    """Any code that runs plans will do, through `hg.jit` and `torch.compile` too."""
    for name, activation in (("hidden", hg.Graph.relu), ("logits", hg.Graph.tanh)):
        g = hg.Graph(f"{name} layer")
        g.output(activation(g, g.tensor_like(x, name="x") @ g.tensor_like(w, name="w")), name=name, uid=100)
        x = g.compile()(x, w / 8)
    return x


def replay(folder):
    print("\n$ hipgraph run FOLDER --backend cpu", flush=True)
    return subprocess.run([sys.executable, "-m", "hipgraph", "run", folder, "--backend", "cpu"]).returncode


with tempfile.TemporaryDirectory() as folder:
    with hg.record(folder):
        logits = model(x)
    error = np.abs(logits - np.tanh(np.maximum(x @ w / 8, 0) @ w / 8)).max()
    print(f"largest error against NumPy is {error:.1e}")
    assert error < 1e-5
    assert replay(folder) == 0

    # As if the recording machine had got one element wrong.
    (path,) = Path(folder).glob("00002_*.tensor100.bin")
    logits[3, 4] += 0.01
    logits.tofile(path)
    assert replay(folder) == 1
