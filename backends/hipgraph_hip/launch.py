"""Packing kernels' arguments and queueing the kernels. This is on the path of every call."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence

from hipgraph.data_types import Number
from hipgraph.tensor import Tensor
from hipgraph_hip.arguments import TENSOR_MAP_ALIGNMENT, TensorMap
from hipgraph_hip.kernel import Kernel
from hipgraph_hip.memory import Array
from hipgraph_hip.runtime.interface import Enqueue, Gpu
from hipgraph_hip.runtime.nvidia import NvidiaGpu

# Allocators hand the same addresses out again and again, so most calls find their arguments already packed.
_MOST_PACKED_CALLS = 64
_ADDRESS = struct.Struct("Q")


class _Launch:
    """One kernel, with all of its arguments that no call changes already in place."""

    def __init__(self, gpu: Gpu, kernel: Kernel, binary: bytes, scalar_slots: Mapping[Tensor, int]) -> None:
        self.enqueue = gpu.load(binary, kernel.name, kernel.geometry)
        self._template = bytearray(kernel.arguments.size)
        self._numbers: list[tuple[Callable[..., None], int, int, int]] = []
        self._maps: list[tuple[Callable[[int, int], None], int, Array]] = []
        for field in kernel.arguments.fields:
            element = struct.Struct(field.format)
            for number, content in enumerate(field.contents):
                offset = field.offset + number * element.size
                match content:
                    case Array():
                        self._numbers.append((element.pack_into, offset, content.buffer.slot, content.displacement))
                    case Tensor():
                        self._numbers.append((element.pack_into, offset, scalar_slots[content], 0))
                    case TensorMap():
                        assert isinstance(gpu, NvidiaGpu)
                        element.pack_into(self._template, offset, gpu.encode_tensor_map(content))
                        self._maps.append((gpu.point_tensor_map, offset, content.array))
                    case _:
                        element.pack_into(self._template, offset, content)
        # Room for `kernelParams`, which is the struct's address, and for aligning the struct after it.
        self._block_type = ctypes.c_char * (_ADDRESS.size + TENSOR_MAP_ALIGNMENT + len(self._template))

    def pack(self, arguments: Sequence[Number]) -> tuple[Enqueue, int, object]:
        """What launches it, the address of its `kernelParams`, and the owner of that memory."""
        block = self._block_type()
        address = ctypes.addressof(block)
        start = _ADDRESS.size + -(address + _ADDRESS.size) % TENSOR_MAP_ALIGNMENT
        _ADDRESS.pack_into(block, 0, address + start)
        memoryview(block).cast("B")[start : start + len(self._template)] = self._template
        for pack_into, offset, slot, displacement in self._numbers:
            pack_into(block, start + offset, arguments[slot] + displacement if displacement else arguments[slot])
        for point, offset, array in self._maps:
            point(address + start + offset, int(arguments[array.buffer.slot]) + array.displacement)
        return self.enqueue, address, block


class HipLauncher:
    """Implements `hipgraph.backend.Launcher`. Packed arguments are never changed, so threads can share them."""

    def __init__(
        self,
        gpu: Gpu,
        kernels: Sequence[Kernel],
        binaries: Sequence[bytes],
        inputs: Sequence[Tensor],
        workspace_size: int,
    ) -> None:
        self.workspace_size = workspace_size
        slots = {tensor: slot for slot, tensor in enumerate(inputs)}
        launches = [_Launch(gpu, kernel, binary, slots) for kernel, binary in zip(kernels, binaries, strict=True)]
        self._float_slots = [slots[t] for t in inputs if t.is_runtime_scalar and t.data_type.is_floating]

        @functools.lru_cache(_MOST_PACKED_CALLS)
        def pack(arguments: tuple[Number, ...], _signs: object) -> list[tuple[Enqueue, int, object]]:
            return [launch.pack(arguments) for launch in launches]

        self._pack = pack

    def __call__(self, arguments: tuple[Number, ...], stream: int) -> None:
        # 0.0 and -0.0 are one key to a cache, but two values to a kernel.
        signs = self._float_slots and tuple(math.copysign(1, arguments[slot]) for slot in self._float_slots)
        for enqueue, parameters, _owner in self._pack(arguments, signs or None):
            enqueue(parameters, stream)
