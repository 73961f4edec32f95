"""Copying host arrays to and from a GPU."""

from dataclasses import replace
from typing import Any

import numpy as np

from hipgraph import layout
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
    if tensor.ragged:
        tensor = replace(tensor, dims=view.shape)
    if not _has_declared_strides(tensor, view):
        if layout.may_overlap_itself(tensor.dims, tensor.strides):
            tensor = replace(tensor, strides=layout.row_major(tensor.dims))
        view, source = empty(tensor), view
        np.copyto(view, source)
    copy = as_type.on_device(device, tensor.dims, tensor.strides, tensor.data_type)
    device.upload(copy.description.address, view.ctypes.data, _size(tensor), stream)
    return copy


def download(device: Device, tensor: Tensor, copy: OwnArray, array: Any, stream: int) -> None:
    """Fills `array` from a GPU array of the declared strides. What lies between its elements is left alone."""
    view = host_view(tensor, array)
    is_direct = _has_declared_strides(tensor, view) and _size(tensor) == view.nbytes
    landing = view if is_direct else empty(tensor)
    device.download(landing.ctypes.data, copy.description.address, _size(tensor), stream)
    if not is_direct:
        np.copyto(view, landing)


def _has_declared_strides(tensor: Tensor, view: np.ndarray[Any, Any]) -> bool:
    return layout.same_layout(tensor.dims, view.strides, tuple(s * view.itemsize for s in tensor.strides))


def _size(tensor: Tensor) -> int:
    return layout.span(tensor.dims, tensor.strides) * tensor.data_type.size
