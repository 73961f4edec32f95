"""The builder's sparse matmul."""

from collections.abc import Sequence
from typing import Unpack

from hipgraph import layout
from hipgraph.building.operations import NodeOptions, Operations
from hipgraph.errors import GraphError
from hipgraph.ops import Matmul, SparseMatmul
from hipgraph.ops.node import node_label
from hipgraph.tensor import Tensor


class SparseMatmuls(Operations):
    def sparse_matmul(
        self, a: Tensor | Sequence[Tensor], b: Tensor | Sequence[Tensor], **options: Unpack[NodeOptions]
    ) -> Tensor:
        """`a @ b`, where one operand is the (values, metadata) pair of a matrix that is 2:4 sparse along K."""
        draft = self._draft
        with draft.step(node_label("sparse_matmul", options.get("name"))):
            op = SparseMatmul(sparse_b=isinstance(a, Tensor))
            pair, dense = (b, a) if op.sparse_b else (a, b)
            if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(dense, Tensor)):
                raise GraphError("exactly one operand must be a (values, metadata) pair of tensors")
            values, metadata, dense = map(draft.own, (*pair, dense))
            given = (dense, values) if op.sparse_b else (values, dense)
            dims = Matmul.result_dims(*(op.expanded(x) if x is values else x for x in given))
            operands = [self._matrix_operand(x, partner, len(dims)) for x, partner in (given, given[::-1])]
            compute = self._compute(options, operands, has_integer_form=True)
            natural = draft.types.natural_result(compute, operands)
            operands.append(self._matrix_operand(metadata, metadata, len(dims)))
            return self._add(op, operands, dims, layout.row_major(dims), compute, compute, natural, options)
