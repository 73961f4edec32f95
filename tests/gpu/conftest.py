"""These tests need a real GPU and a PyTorch that can use it. They skip without one, in CI too."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def backend():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return "amd" if torch.version.hip else "nvidia"
