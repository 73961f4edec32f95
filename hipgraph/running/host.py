"""Running on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph.backend import HostExecutable
from hipgraph.errors import BackendError
from hipgraph.running.overlap import in_place_outputs, is_only_scattered_into
from hipgraph.running.runner import BoundArray, Runner, host_view, leading_array
from hipgraph.tensor import Tensor


class _BoundHostArray(np.ndarray[Any, Any], BoundArray):
    pass


@dataclass(frozen=True)
class HostRunner(Runner):
    executable: HostExecutable

    def call(self, inputs: Sequence[Any]) -> list[Any]:
        found = self.check_inputs(inputs)
        kind, like, _ = leading_array(dict(zip(self.program.inputs, inputs, strict=True)), found)
        outputs = [kind.allocator(tensor, like, None)()[0] for tensor in self.program.outputs]
        self._run(inputs, outputs, overwritten=set())
        return [kind.finished(output, like) for output in outputs]

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any, workspace: Any) -> None:
        pairs = in_place_outputs(self.program, self.check_inputs(inputs) | self.check_outputs(outputs))
        overwritten = {source for output, source in pairs if not is_only_scattered_into(self.program, output, source)}
        self._run(inputs, outputs, overwritten)

    def keep(self, tensor: Tensor, array: Any) -> Any:
        return host_view(tensor, array).copy(order="K").view(_BoundHostArray)

    def _run(self, inputs: Sequence[Any], outputs: Sequence[Any], overwritten: set[Tensor]) -> None:
        def readable(tensor: Tensor, value: Any) -> NDArray[Any]:
            view = host_view(tensor, value)
            return view.copy(order="K") if tensor in overwritten else view

        try:
            self.executable.run(
                list(map(readable, self.program.inputs, inputs)),
                list(map(host_view, self.program.outputs, outputs)),
            )
        except MemoryError as error:
            raise BackendError(f"out of host memory: {error}") from None
