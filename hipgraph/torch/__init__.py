"""hipgraph from PyTorch. `torch.compile(model, backend="hipgraph")` needs no import; a `Report` says what it did."""

from hipgraph.torch.report import Report

__all__ = ["Report"]
