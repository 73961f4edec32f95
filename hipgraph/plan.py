"""The plan: a compiled graph, ready to call."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from hipgraph import recording
from hipgraph.arrays import kind_of
from hipgraph.backend import DeviceExecutable, HostExecutable, Kernel, Options, load_backend
from hipgraph.device import HOST
from hipgraph.program import Program
from hipgraph.recording.copies import host_copy
from hipgraph.running.checks import check_array, check_scalar
from hipgraph.running.gpu import GpuRunner
from hipgraph.running.host import HostRunner
from hipgraph.running.runner import Runner
from hipgraph.running.signature import Signature
from hipgraph.tensor import Tensor

_DEFAULT_OPTIONS = Options()


class Plan:
    """Get one from `Graph.compile`. Threads, streams and device-graph captures can share it."""

    def __init__(
        self,
        backend: str,
        program: Program,
        executable: HostExecutable | DeviceExecutable,
        options: Options = _DEFAULT_OPTIONS,
    ) -> None:
        self._backend = backend
        self._options = options
        self._executable = executable
        self._signature = Signature(program, bound={})
        self._runner: Runner = (
            HostRunner(program, HOST, executable)
            if isinstance(executable, HostExecutable)
            else GpuRunner(program, executable.device.location, executable)
        )

    def __call__(self, /, *arrays: Any, **arrays_by_name: Any) -> Any:
        """Allocates and returns the output, or a tuple in the order of `Graph.outputs`.

        Results are arrays of the inputs' kind, on their device. GPU arrays are used in place, on their
        library's current stream, and nothing waits for the GPU.
        """
        inputs = self._signature.of_call(arrays, arrays_by_name)
        if recording.recorders:
            outputs = recording.observe(self, inputs, lambda: self._runner.call(inputs))
        else:
            outputs = self._runner.call(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def execute(self, arrays: Mapping[Any, Any], *, stream: Any = None, workspace: Any = None) -> None:
        """Writes into the caller's output arrays. `arrays` is keyed by tensor, name or uid.

        On a GPU, `stream` replaces the current one, and `workspace` is an array of at least
        `workspace_size` bytes to use in place of one from the arrays' allocator.
        """
        inputs, outputs = self._signature.of_execute(arrays)
        if recording.recorders:
            run = functools.partial(self._runner.execute, inputs, outputs, stream, workspace)
            recording.observe(self, inputs, run, outputs, stream)
        else:
            self._runner.execute(inputs, outputs, stream, workspace)
        for output in outputs:
            kind_of(output).note_write(output)

    def bind(self, /, **arrays: Any) -> Plan:
        """A plan with these inputs fixed. A GPU array is used in place; a host array is copied, once."""
        return self._with_bound({self._signature.free_input(name): array for name, array in arrays.items()})

    def _with_bound(self, values: Mapping[Tensor, Any]) -> Plan:
        signature, runner = self._signature, self._runner
        bound = dict(signature.bound)
        for tensor, array in values.items():
            if tensor.is_runtime_scalar:
                bound[tensor] = check_scalar(tensor, array)
            else:
                check_array(tensor, array, runner.location)
                bound[tensor] = runner.keep(tensor, array)
        plan = self.__copy__()
        plan._signature = Signature(signature.program, bound)
        return plan

    def __copy__(self) -> Plan:
        plan = object.__new__(Plan)
        vars(plan).update(vars(self))
        return plan

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the graph, the options and the values of the bound arrays. Loading it compiles."""
        bound = {tensor: host_copy(self._runner, tensor, value) for tensor, value in self._signature.bound.items()}
        return _unpickled, (self._backend, self._signature.program, self._options, bound)

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """What a call runs, in order, each with a `name` and a `source`."""
        return tuple(self._executable.kernels)

    @property
    def workspace_size(self) -> int:
        """The bytes of GPU memory that a call needs for its intermediates."""
        return self._executable.workspace_size

    def explain(self) -> str:
        """What was built, what fused, and why a fast path was not taken."""
        return self._executable.explain()

    def __repr__(self) -> str:
        kernels = f"{len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}"
        return f"<plan for {self.backend}: {kernels}, {self.workspace_size:,} bytes of workspace>"


def compile_program(backend: str, program: Program, options: Options) -> Plan:
    return Plan(backend, program, load_backend(backend).compile(program, options), options)


def _unpickled(backend: str, program: Program, options: Options, bound: Mapping[Tensor, Any]) -> Plan:
    return compile_program(backend, program, options)._with_bound(bound)
