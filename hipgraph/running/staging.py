"""Copying host arrays to and from a GPU."""

from dataclasses import replace
from typing import Any

import numpy as np

from hipgraph import layout, packing
from hipgraph.arrays import OwnArray
from hipgraph.arrays.numpy_arrays import empty
from hipgraph.device import Device
from hipgraph.running.runner import BoundArray, host_view
from hipgraph.tensor import Tensor


class BoundDeviceArray(OwnArray, BoundArray):
    pass


def upload(device: Device, tensor: Tensor, array: Any, stream: int, as_type: type[OwnArray] = OwnArray) -> OwnArray:
    """A copy on the GPU, with the declared strides if they can hold it, so that nothing is compiled again."""
    view = host_view(tensor, array)
    if tensor.data_type.is_packed:
        view = view if view.dtype == np.uint8 else packing.pack(tensor, view)
        tensor = packing.as_bytes(tensor)
    if tensor.ragged:
        tensor = replace(tensor, dims=view.shape)
    if not _has_declared_strides(tensor, view):
        if layout.may_overlap_itself(tensor.dims, tensor.strides):
            tensor = replace(tensor, strides=layout.row_major(tensor.dims))
        view, source = empty(tensor), view
        np.copyto(view, source)
    copy = as_type.on_device(device, tensor.dims, tensor.strides, tensor.data_type)
    device.upload(copy.description.address, view.ctypes.data, packing.byte_count(tensor), stream)
    return copy


def allocate(device: Device, tensor: Tensor) -> OwnArray:
    """An array on the GPU for an output, with the declared strides."""
    held = packing.as_bytes(tensor)
    return OwnArray.on_device(device, held.dims, held.strides, held.data_type)


def download(device: Device, tensor: Tensor, copy: OwnArray, array: Any, stream: int) -> None:
    """Fills `array` from a GPU array of the declared strides. What lies between its elements is left alone."""
    view, held = host_view(tensor, array), packing.as_bytes(tensor)
    unpacks = view.dtype != held.data_type.numpy
    is_direct = not unpacks and _has_declared_strides(held, view) and packing.byte_count(held) == view.nbytes
    landing = view if is_direct else empty(held)
    device.download(landing.ctypes.data, copy.description.address, packing.byte_count(held), stream)
    if not is_direct:
        np.copyto(view, packing.unpack(tensor, landing) if unpacks else landing)


def _has_declared_strides(tensor: Tensor, view: np.ndarray[Any, Any]) -> bool:
    return layout.same_layout(tensor.dims, view.strides, tuple(s * view.itemsize for s in tensor.strides))
