"""The program that hipRTC runs in. It answers each pickled (source, options) with (code object or None, log).

It is started by its path, so that it does not pay for importing hipgraph and NumPy.
"""

import os
import pickle
import resource
import sys
from typing import Any


class _FailedError(Exception):
    pass


def _result(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise _FailedError(outcome[0].name)
    return outcome[-1]


def _fetched(get_size: Any, get_bytes: Any, program: Any) -> bytes:
    buffer = bytearray(_result(get_size(program)))
    if buffer:
        _result(get_bytes(program, buffer))
    return bytes(buffer)


def _compile(hiprtc: Any, source: str, options: list[str]) -> tuple[bytes | None, str]:
    program = _result(hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.hip", 0, [], []))
    try:
        (status,) = hiprtc.hiprtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = _fetched(hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog, program)
            return None, log.rstrip(b"\0").decode(errors="replace") or status.name
        return _fetched(hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode, program), ""
    finally:
        _result(hiprtc.hiprtcDestroyProgram(program.createRef()))


def _serve() -> None:
    # A crash is expected for an unknown target, and its core file would be of no use.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The libraries may print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    from hip import hiprtc

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(_compile(hiprtc, *pickle.load(sys.stdin.buffer)), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
