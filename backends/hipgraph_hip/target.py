"""The GPU that code is generated for."""

import re
from dataclasses import dataclass

from hipgraph.errors import BackendError

_KIB = 1024
_NVIDIA_SHARED_MEMORY = {75: 64 * _KIB, 80: 163 * _KIB, 87: 163 * _KIB, 90: 227 * _KIB, 100: 227 * _KIB}
_CHIPLETS = {"gfx942": 8, "gfx950": 8}
_TYPICAL_PROCESSORS = {"gfx90a": 104, "gfx942": 304, "gfx950": 256, "sm_80": 108, "sm_90a": 132}


@dataclass(frozen=True)
class Target:
    arch: str
    """As the compiler takes it: "sm_90a", "gfx1100", "gfx942:sramecc+:xnack-"."""
    processors: int
    """Multiprocessors or compute units. It guides the choice of tiles, and never affects a result's validity."""

    @classmethod
    def named(cls, arch: str, processors: int | None = None) -> "Target":
        if not re.fullmatch(r"sm_\d{2,3}[af]?|gfx\d{2,3}[0-9a-f](:(xnack|sramecc)[+-]){0,2}", arch):
            raise BackendError(f"{arch!r} is not a GPU target; write one like gfx942, gfx90a:xnack- or sm_90a")
        return cls(arch, processors or _TYPICAL_PROCESSORS.get(arch.partition(":")[0], 64))

    @property
    def chip(self) -> str:
        """The architecture without its feature suffixes."""
        return self.arch.partition(":")[0]

    @property
    def vendor(self) -> str:
        return "nvidia" if self.arch.startswith("sm_") else "amd"

    @property
    def compute_capability(self) -> int:
        """90 for sm_90a, and 0 for AMD's chips."""
        return int(self.chip.removeprefix("sm_").rstrip("af")) if self.vendor == "nvidia" else 0

    @property
    def wave_size(self) -> int:
        """The compilers' default. AMD's chips from gfx10 on have four digits."""
        return 64 if self.vendor == "amd" and len(self.chip) == len("gfx942") else 32

    @property
    def shared_memory(self) -> int:
        """The bytes of shared memory (LDS) that one block may use."""
        if self.vendor == "amd":
            return 160 * _KIB if self.chip == "gfx950" else 64 * _KIB
        return _NVIDIA_SHARED_MEMORY.get(self.compute_capability, 99 * _KIB)

    @property
    def chiplets(self) -> int:
        """How many dies, each with its own L2, take turns at receiving blocks."""
        return _CHIPLETS.get(self.chip, 1)
