"""The GPU backends. A graph goes lower -> fuse -> schedule -> emit -> compile and cache -> launch."""

from hipgraph_hip.backend import HipBackend
from hipgraph_hip.runtime.amd import AmdRuntime
from hipgraph_hip.runtime.nvidia import NvidiaRuntime

AMD = HipBackend(AmdRuntime())
NVIDIA = HipBackend(NvidiaRuntime())
