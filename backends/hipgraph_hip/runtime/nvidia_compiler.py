"""Compiling for NVIDIA GPUs with NVRTC."""

import re
from typing import Any

from hipgraph.errors import BackendError
from hipgraph.offline import Usage
from hipgraph_hip.runtime.interface import Compiler
from hipgraph_hip.target import Target

INSTALL_HINT = "install hipgraph with its `nvidia` extra"

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")


class Nvrtc(Compiler):
    def __init__(self) -> None:
        try:
            from cuda.bindings import nvrtc

            _, major, minor = nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError, OSError) as error:
            raise BackendError(f"NVRTC cannot be loaded; {INSTALL_HINT} ({error})") from None
        self._nvrtc = nvrtc
        self._version = f"NVRTC {major}.{minor}"
        self._capabilities = self._checked(nvrtc.nvrtcGetSupportedArchs())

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
        nvrtc = self._nvrtc
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={target.arch}", *extra_options)]
        program = self._checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.hip", 0, [], []))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = self._fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace")
            if status:
                raise BackendError(f"{self._version} failed to compile for {target.arch} ({status.name}):\n{text}")
            return self._fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text
        finally:
            self._checked(nvrtc.nvrtcDestroyProgram(program))

    def _fetch(self, program: Any, get_size: Any, get: Any) -> bytes:
        content = bytearray(self._checked(get_size(program)))
        self._checked(get(program, content))
        return bytes(content)

    def _checked(self, result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise BackendError(f"{self._version} failed with {result[0].name}")
        return result[-1]
