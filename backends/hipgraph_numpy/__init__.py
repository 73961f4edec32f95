"""The backends that run on the host: `reference`, the oracle, and `cpu`, NumPy at BLAS speed."""

from hipgraph_numpy.cpu import CpuBackend
from hipgraph_numpy.reference import ReferenceBackend

CPU = CpuBackend()
REFERENCE = ReferenceBackend()

__all__ = ["CPU", "REFERENCE"]
