"""The bounds of attention: an error for each logit, carried through the softmax into each output.

With weights p that may each be off by d, an average o of v is off by at most sum(d * |v - o|) / sum(p - d).
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hipgraph.agreement import Bounds
from hipgraph.data_types import DataType
from hipgraph.ops import Node, Sdpa
from hipgraph.tensor import Tensor
from hipgraph_numpy.attention import origin
from hipgraph_numpy.bounds import intervals
from hipgraph_numpy.conversion import Array
from hipgraph_numpy.matmul import product
from hipgraph_numpy.sequences import Block, Sequences

_TF32_ERROR = 2.0**-10  # of an operand that is truncated to 11 bits
_PROBABILITY_ERRORS = {DataType.BFLOAT16: (2.0**-8, 0.0), DataType.HALF: (2.0**-11, 2.0**-25)}
"""Relative, and absolute against the row's largest, of a probability that is rounded to the type of v."""
_LOGIT_ROUNDINGS = 8  # scaling, the bias, ALiBi, the change to base 2, and taking off the maximum


class _Ball(NamedTuple):
    centre: Array
    radius: Array | None = None
    """None for exact values."""

    @property
    def reach(self) -> Array:
        return np.abs(self.centre) if self.radius is None else np.abs(self.centre) + self.radius


class _Rows(NamedTuple):
    """What is known of some rows: each is [batches, heads, rows, 1], or Dv wide for o."""

    o: Array
    o_error: Array
    largest: Array
    """The logit that the sums are relative to."""
    least_max: Array
    most_max: Array
    least_sum: Array
    most_sum: Array


def attention_bounds(node: Node, operands: Mapping[str, Bounds], *, tf32: bool) -> dict[str, Bounds]:
    """`operands` and the results are by port."""
    integers = {port: x for port, x in operands.items() if node.inputs[port].data_type.is_integer}
    sequences = Sequences(node, {port: x.low for port, x in integers.items()})
    rule = _Rule(node, sequences, operands, tf32=tf32)
    rows = rule.of_rows_with_no_key()
    for block in sequences.blocks():
        for whole, part in zip(rows, rule.of_block(block, _Rows(*map(block.of_rows, rows))), strict=True):
            block.of_rows(whole)[...] = part

    # A statistic is the logarithm of a sum that was made relative to one maximum or another.
    slack = rule.sum_error + _LOGIT_ROUNDINGS * rule.half_ulp * np.abs(origin(rows.largest))
    least, most = rows.largest + np.log(rows.least_sum) - slack, rows.largest + np.log(rows.most_sum) + slack
    ends = {
        "o": (rows.o - rows.o_error, rows.o + rows.o_error),
        "stats": (least, most),
        "max": (rows.least_max, rows.most_max),
        "sum_exp": (np.exp(least - origin(rows.most_max)), np.exp(most - origin(rows.least_max))),
    }
    is_layout_known = all(np.array_equal(x.low, x.high) for x in integers.values())
    results = {}
    for port, tensor in node.outputs.items():
        beyond_the_length = -np.inf if port in ("stats", "max") else 0.0
        low, high = (np.where(sequences.live_rows, end, beyond_the_length) for end in ends[port])
        is_wild = rule.wild_rows | rule.wild_columns if port == "o" else rule.wild_rows
        is_wild = (is_wild & sequences.live_rows) | np.isnan(low) | ~(high < np.inf) | (not is_layout_known)
        bounds = intervals.unbounded_where(is_wild, Bounds(low, high, np.zeros(low.shape, np.bool_)))
        bounds = bounds.rearranged(lambda array, port=port: sequences.stored(port, array))  # type: ignore[misc]
        results[port] = intervals.stored(bounds, node.arithmetic_type, tensor.data_type)
    return results


class _Rule:
    def __init__(self, node: Node, sequences: Sequences, operands: Mapping[str, Bounds], *, tf32: bool) -> None:
        assert isinstance(node.op, Sdpa)
        self._sequences, self._has_alibi, sizes = sequences, node.op.alibi_mask, sequences.sizes
        self._limits = np.finfo(node.arithmetic_type.numpy)
        self._q, self._k, self._v = (self._padded(port, operands[port]) for port in "qkv")
        self._key_reach, self._value_reach = self._k.reach, self._v.reach
        self._bias = operands.get("attn_mask")
        scale = node.op.scale(node)
        self._scale = _ball(operands["scale"]) if isinstance(scale, Tensor) else _Ball(np.array(scale))
        self._sinks = _ball(operands.get("sink_token", Bounds.exactly(np.full((1, 1, 1, 1), -np.inf))))

        self.half_ulp = float(self._limits.eps) / 2
        # As in a matmul, with a few more ulp for each time that the running maximum rescales the sums.
        self.sum_error = self.half_ulp * (sizes.keys + 64)
        self._product_error = self.half_ulp * (sizes.head_size + 16)
        self._weight_error, self._least_weight = _PROBABILITY_ERRORS.get(node.inputs["v"].data_type, (0.0, 0.0))
        if tf32 and node.arithmetic_type is DataType.FLOAT:
            self._product_error += _TF32_ERROR * sum(node.inputs[port].data_type.size > 2 for port in "qk")
            self._weight_error += _TF32_ERROR * 2 * (node.inputs["v"].data_type.size > 2)

        # A backend may add its mask to the scores and multiply v by 0, so even a masked infinity can show.
        most = float(self._limits.max) / sizes.keys
        largest_key = _by_query_head(self._key_reach.max((2, 3), keepdims=True), sizes.query_heads)
        largest_score = self._q.reach.sum(3, keepdims=True) * largest_key * np.maximum(self._scale.reach.item(), 1)
        self.wild_rows = ~(largest_score < float(self._limits.max) / 2)
        self.wild_columns = _by_query_head(~(self._value_reach.max(2, keepdims=True) < most), sizes.query_heads)
        if self._bias:
            is_wild = ~(self._bias.high < np.inf) | self._bias.may_be_nan
            self.wild_rows = self.wild_rows | is_wild.any(-1, keepdims=True)

    def of_rows_with_no_key(self) -> _Rows:
        sizes = self._sequences.sizes
        sinks, errors = self._sinks.centre, self._logit_error(self._sinks)
        errors = np.where(sinks == -np.inf, 0, errors)
        has_sink = sinks > -np.inf
        statistics = (sinks, sinks - errors, sinks + errors, has_sink * np.exp(-errors), has_sink * np.exp(errors))
        o, o_error = np.zeros((2, *sizes.of_result))
        return _Rows(o, o_error, *(np.broadcast_to(each, sizes.of_statistics).copy() for each in statistics))

    def of_block(self, block: Block, sink: _Rows) -> _Rows:
        """`sink` is what the same rows would be with no key."""
        logits, errors = self._logits(block)
        largest = np.maximum(logits.max(3, keepdims=True), sink.largest)
        shift = origin(largest)
        shift_error = _LOGIT_ROUNDINGS * self.half_ulp * np.abs(shift)
        least_max, least_sum, _ = _softmax(logits - errors, sink.least_max, shift + shift_error)
        most_max, most_sum, most_weights = _softmax(logits + errors, sink.most_max, shift - shift_error)
        _, total, weights = _softmax(logits, sink.largest, shift)

        rounding = self._weight_error + self.sum_error
        least_weight = max(self._least_weight, float(self._limits.tiny)) * (total > 0)
        weight_errors = most_weights * (1 + rounding) - weights + least_weight
        divisor = np.where(total == 0, 1, total)
        o = product(weights, block.of_keys(self._v.centre)) / divisor
        o_error = product(weight_errors, block.of_keys(self._value_reach))
        o_error += np.abs(o) * (most_sum * (1 + rounding) - total + least_weight * logits.shape[3])
        if self._v.radius is not None:
            o_error += product(weights, block.of_keys(self._v.radius))
        o_error = o_error / np.where(total == 0, 1, least_sum * (1 - rounding)) + float(self._limits.tiny) * (total > 0)
        return _Rows(o, o_error, largest, least_max, most_max, least_sum, most_sum)

    def _logits(self, block: Block) -> tuple[Array, Array]:
        """Each logit and its error."""
        q = _Ball(block.of_rows(self._q.centre), None if self._q.radius is None else block.of_rows(self._q.radius))
        logits = product(q.centre, block.of_keys(self._k.centre).swapaxes(2, 3))
        q_error = self._product_error * q.reach + (0 if q.radius is None else q.radius)
        errors = product(q_error, block.of_keys(self._key_reach).swapaxes(2, 3))
        if self._k.radius is not None:
            errors += product(np.abs(q.centre), block.of_keys(self._k.radius).swapaxes(2, 3))
        errors *= self._scale.reach.item()
        errors += np.abs(logits) * self._logit_error(self._scale).item()
        logits *= self._scale.centre.item()
        terms = [_ball(self._bias.rearranged(block.of_scores))] if self._bias else []
        terms += [_Ball(self._sequences.alibi(block))] if self._has_alibi else []
        masked = self._sequences.masked(block)
        for term in terms:
            logits += term.centre
            errors += self._logit_error(term)
            masked = masked | (term.centre == -np.inf)
        np.copyto(logits, -np.inf, where=masked)
        np.copyto(errors, 0, where=masked)
        return logits, errors

    def _logit_error(self, term: _Ball) -> Array:
        return _LOGIT_ROUNDINGS * self.half_ulp * np.abs(term.centre) + (0 if term.radius is None else term.radius)

    def _padded(self, port: str, x: Bounds) -> _Ball:
        return _ball(x.rearranged(lambda array: self._sequences.padded(port, array)))


def _softmax(logits: Array, sink: Array, shift: Array) -> tuple[Array, Array, Array]:
    """Each row's maximum and its sum of weights, and the weights of the keys, which take the place of `logits`."""
    largest = np.maximum(logits.max(3, keepdims=True), sink)
    weights = np.exp(np.subtract(logits, shift, out=logits), out=logits)
    return largest, weights.sum(3, keepdims=True) + np.exp(sink - shift), weights


def _ball(x: Bounds) -> _Ball:
    low = x.low.astype(np.float64)
    if x.is_exact:
        return _Ball(low)
    high = x.high.astype(np.float64)
    # Only a certain minus infinity masks: any other infinite range has no centre.
    is_known = (np.isfinite(low) & np.isfinite(high) | (low == high)) & ~x.may_be_nan
    return _Ball(np.where(is_known, low / 2 + high / 2, np.nan), np.where(low == high, 0, high / 2 - low / 2))


def _by_query_head(array: Array, heads: int) -> Array:
    return np.repeat(array, heads // array.shape[1], axis=1)
