"""Compiling for NVIDIA GPUs with NVRTC."""

import contextlib
import ctypes
import os
import re

from hipgraph.errors import BackendError
from hipgraph.offline import Usage
from hipgraph_hip.runtime.interface import Compiler
from hipgraph_hip.target import Target

INSTALL_HINT = "install hipgraph with its `nvidia` extra"

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--minimal")
_LIBRARY = "libnvrtc.so.13"


def _library() -> ctypes.CDLL:
    """Importing NVIDIA's path finder, as its bindings do, takes 50 ms, and it too prefers a copy that is loaded."""
    with contextlib.suppress(AttributeError, OSError):
        return ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)  # PyTorch has loaded it. Windows lacks the flag.
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendError(f"NVRTC cannot be loaded; {INSTALL_HINT} ({error})") from None


class Nvrtc(Compiler):
    def __init__(self) -> None:
        self._library = _library()
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self._version = f"NVRTC {major.value}.{minor.value}"
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        self._capabilities = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", self._capabilities)

    def identity(self, target: Target) -> str:
        if target.compute_capability not in self._capabilities:
            known = ", ".join(f"sm_{capability}" for capability in self._capabilities)
            raise BackendError(f"{self._version} cannot compile for {target.arch}; it knows {known}")
        return " ".join((self._version, *_OPTIONS))

    def compile(self, source: str, target: Target) -> bytes:
        return self.compile_with_log(source, target)[0]

    def compile_with_usage(self, source: str, target: Target) -> tuple[bytes, Usage]:
        # A result from the driver's cache would come with no report.
        binary, log = self.compile_with_log(source, target, "--ptxas-options=--verbose", "--no-cache")

        def reported(what: str) -> int:
            return sum(map(int, re.findall(rf"(\d+) {what}", log)))

        spills, scratch = reported("bytes spill stores") // 4, reported("bytes stack frame")
        return binary, Usage(reported("registers"), None, spills, scratch, reported("bytes smem"))

    def compile_with_log(self, source: str, target: Target, *extra_options: str) -> tuple[bytes, str]:
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={target.arch}", *extra_options)]
        program = ctypes.c_void_p()
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.hip", 0, None, None)
        try:
            status = self._library.nvrtcCompileProgram(
                program, len(options), (ctypes.c_char_p * len(options))(*options)
            )
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                cause = self._status_name(status)
                raise BackendError(f"{self._version} failed to compile for {target.arch} ({cause}):\n{log}")
            return self._fetch(program, "CUBIN"), log
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, content)
        return content.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise BackendError(f"{function} failed with {self._status_name(status)}")

    def _status_name(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())
