"""The inner loops of matrix products, as LLVM IR.

A product is computed one tile at a time. The tile's accumulators stay in vector registers, and an
epilogue applies the activation or its derivative as they are stored. LLVM does not find that form
by itself.

Activations are matrices (feature, sample), with the samples padded to a multiple of `LANE_COUNT`.
A tile that extends past a matrix's last row repeats that row, so no height needs a remainder loop.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic


def _get_lane_count() -> int:
    """Return how many float32 values fit in a vector register of Numba's target CPU."""
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    if "+avx512f" in features:
        return 16
    return 8 if "+avx" in features else 4


LANE_COUNT = _get_lane_count()
_VECTOR_TYPE = ir.VectorType(ir.FloatType(), LANE_COUNT)
_ZEROS = _VECTOR_TYPE(None)

#: The epilogues. A backward one multiplies by the activation's derivative, which it computes from
#: the activations that the result overwrites.
IDENTITY, RELU, TANH, RELU_BACKWARD, TANH_BACKWARD = range(5)

# A minimax fit of tanh(x) / x on [0, 9], to 2e-8, as a ratio of polynomials in x².
_TANH_NUMERATOR = (1.34198263e-8, 2.06612655e-5, 3.49899625e-3, 0.133839804, 1.0)
_TANH_DENOMINATOR = (7.80473109e-7, 3.29103865e-4, 0.025890207, 0.467173019, 1.0)
_TANH_MAX_INPUT = 9.0


class _MatrixEmitter:
    """Emits the IR that reads and writes a two-dimensional array. Indices are IR values."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context = context
        self._builder = builder
        self._array_type = array_type
        self._array = context.make_array(array_type)(context, builder, value)
        self.height, self.width = cgutils.unpack_tuple(builder, self._array.shape)

    def get_element_pointer(self, row: Any, column: Any) -> Any:
        return cgutils.get_item_pointer(
            self._context, self._builder, self._array_type, self._array, (row, column)
        )

    def _get_vector_pointer(self, row: Any, column: Any, vector_type: Any) -> Any:
        pointer = self.get_element_pointer(row, column)
        return self._builder.bitcast(pointer, vector_type.as_pointer())

    def load_vector(self, row: Any, column: Any) -> Any:
        return self._builder.load(self._get_vector_pointer(row, column, _VECTOR_TYPE), align=4)

    def store_vector(self, vector: Any, row: Any, column: Any) -> None:
        self._builder.store(vector, self._get_vector_pointer(row, column, vector.type), align=4)

    def broadcast_element(self, row: Any, column: Any) -> Any:
        """Return a vector with one element in every lane."""
        element = self._builder.load(self.get_element_pointer(row, column))
        vector = self._builder.insert_element(_ZEROS, element, cgutils.int32_t(0))
        return _emit_shuffle(self._builder, vector, vector, [0] * LANE_COUNT)


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Return the vector of these lanes from the concatenation of `first` and `second`."""
    lanes = list(lanes)
    mask = ir.VectorType(cgutils.int32_t, len(lanes))(lanes)
    return builder.shuffle_vector(first, second, mask)


def _create_constant(value: float) -> Any:
    """Return a vector with `value` in every lane."""
    return _VECTOR_TYPE([value] * LANE_COUNT)


def _emit_indices(
    builder: Any, first: Any, count: int, step: int = 1, stop: Any = None
) -> list[Any]:
    """Return `count` indices from `first`. Those that reach `stop` are replaced by stop − step."""
    indices = [builder.add(first, first.type(offset * step)) for offset in range(count)]
    if stop is None:
        return indices
    last = builder.sub(stop, stop.type(step))
    return [builder.select(builder.icmp_signed("<", index, last), index, last) for index in indices]


def _emit_multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    # The flag lets LLVM contract these two operations into one fused multiply-add.
    product = builder.fmul(first, second, flags=["contract"])
    return builder.fadd(product, addend, flags=["contract"])


def _emit_accumulation_loop(
    builder: Any, stop: Any, step: int, load_factors: Callable[[Any], list[tuple[Any, Any]]]
) -> list[Any]:
    """Return vectors that are each a sum of products over the indices in range(0, stop, step).

    `load_factors(index)` gives the two vectors to multiply for each sum. `stop` must be positive.
    """
    accumulators = [
        cgutils.alloca_once_value(builder, builder.fmul(*factors))
        for factors in load_factors(stop.type(0))
    ]
    with cgutils.for_range_slice(builder, stop.type(step), stop, stop.type(step)) as (index, _):
        for accumulator, (first, second) in zip(accumulators, load_factors(index), strict=True):
            total = _emit_multiply_add(builder, first, second, builder.load(accumulator))
            builder.store(total, accumulator)
    return [builder.load(accumulator) for accumulator in accumulators]


def _emit_polynomial(builder: Any, coefficients: Sequence[float], x: Any) -> Any:
    """Evaluate a polynomial by Horner's method. The highest degree's coefficient is first."""
    total = _create_constant(coefficients[0])
    for coefficient in coefficients[1:]:
        total = _emit_multiply_add(builder, total, x, _create_constant(coefficient))
    return total


def _emit_tanh(builder: Any, x: Any) -> Any:
    # An ordered comparison is false for a NaN, which therefore propagates.
    for comparison, limit in ((">", _TANH_MAX_INPUT), ("<", -_TANH_MAX_INPUT)):
        limits = _create_constant(limit)
        x = builder.select(builder.fcmp_ordered(comparison, x, limits), limits, x)
    square = builder.fmul(x, x)
    numerator = builder.fmul(x, _emit_polynomial(builder, _TANH_NUMERATOR, square))
    return builder.fdiv(numerator, _emit_polynomial(builder, _TANH_DENOMINATOR, square))


def _emit_epilogue(builder: Any, epilogue: int, values: Any, activations: Any) -> Any:
    """Return the result of `epilogue` for `values`. As in torch, ReLU does not mask a NaN."""
    if epilogue == RELU:
        return builder.select(builder.fcmp_ordered("<", values, _ZEROS), _ZEROS, values)
    if epilogue == TANH:
        return _emit_tanh(builder, values)
    if epilogue == RELU_BACKWARD:
        return builder.select(builder.fcmp_ordered("<=", activations, _ZEROS), _ZEROS, values)
    if epilogue == TANH_BACKWARD:  # values × (1 − activations²)
        negated = builder.fneg(activations)
        derivative = _emit_multiply_add(builder, negated, activations, _create_constant(1))
        return builder.fmul(values, derivative)
    return values


def _emit_pairwise_add(builder: Any, first: Any, second: Any) -> Any:
    """Map each four lanes [a, b, c, d] and [e, f, g, h] to [a + b, c + d, e + f, g + h]."""
    even_lanes = [
        start + offset
        for start in range(0, LANE_COUNT, 4)
        for offset in (0, 2, LANE_COUNT, LANE_COUNT + 2)
    ]
    even = _emit_shuffle(builder, first, second, even_lanes)
    odd = _emit_shuffle(builder, first, second, [lane + 1 for lane in even_lanes])
    return builder.fadd(even, odd)


def _emit_horizontal_sums(builder: Any, vectors: Sequence[Any]) -> Any:
    """Return a four-lane vector, whose lane i is the sum of all lanes of `vectors[i]`."""
    first_pair = _emit_pairwise_add(builder, vectors[0], vectors[1])
    second_pair = _emit_pairwise_add(builder, vectors[2], vectors[3])
    sums = _emit_pairwise_add(builder, first_pair, second_pair)
    while (lane_count := sums.type.count) > 4:
        lower_half = _emit_shuffle(builder, sums, sums, range(lane_count // 2))
        upper_half = _emit_shuffle(builder, sums, sums, range(lane_count // 2, lane_count))
        sums = builder.fadd(lower_half, upper_half)
    return sums


def create_matmul_tile(row_count: int, vector_count: int, clamps_samples: bool = False) -> Any:
    """Return an intrinsic that computes one tile of out = epilogue(left @ right).

    Its arguments are (out, left, right, first_row, first_sample, batch_size, epilogue).

    Args:
        row_count: The tile's height.
        vector_count: Its width, in vectors of `LANE_COUNT` samples.
        clamps_samples: Whether it may extend past `batch_size`, by repeating the last vector.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, left, right = (
            _MatrixEmitter(context, builder, signature.args[i], arguments[i]) for i in range(3)
        )
        first_row, first_sample, batch_size, epilogue = arguments[3:]
        rows = _emit_indices(builder, first_row, row_count, stop=left.height)
        sample_stop = batch_size if clamps_samples else None
        samples = _emit_indices(builder, first_sample, vector_count, LANE_COUNT, sample_stop)
        positions = [(row, sample) for row in rows for sample in samples]

        def load_factors(inner_index: Any) -> list[tuple[Any, Any]]:
            return [
                (left.broadcast_element(row, inner_index), right.load_vector(inner_index, sample))
                for row, sample in positions
            ]

        products = _emit_accumulation_loop(builder, left.width, 1, load_factors)

        # `epilogue` is known only at run time, so emit a branch for each of its values.
        for case in (IDENTITY, RELU, TANH, RELU_BACKWARD, TANH_BACKWARD):
            with builder.if_then(builder.icmp_signed("==", epilogue, epilogue.type(case))):
                # Every load precedes the first store, as a clamped position occurs repeatedly.
                results = [
                    _emit_epilogue(builder, case, product, out.load_vector(*position))
                    for product, position in zip(products, positions, strict=True)
                ]
                for result, position in zip(results, positions, strict=True):
                    out.store_vector(result, *position)

    def compute_tile(  # type: ignore[no-untyped-def]
        typing_context, out, left, right, first_row, first_sample, batch_size, epilogue
    ):
        return types.void(out, left, right, *[types.intp] * 4), emit_code

    return intrinsic(compute_tile)


def create_transposed_tile(row_count: int, column_count: int) -> Any:
    """Return an intrinsic that computes one tile of out = left @ right.T, summed over samples.

    Its arguments are (out, left, right, first_row, first_column, batch_size).

    Args:
        row_count: The tile's height. The element count must be a multiple of 4.
        column_count: Its width: 1, or 4 if each row of `out` is contiguous. It is not clamped.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, left, right = (
            _MatrixEmitter(context, builder, signature.args[i], arguments[i]) for i in range(3)
        )
        first_row, first_column, batch_size = arguments[3:]
        rows = _emit_indices(builder, first_row, row_count, stop=left.height)
        columns = _emit_indices(builder, first_column, column_count)

        def load_factors(sample: Any) -> list[tuple[Any, Any]]:
            return [
                (left.load_vector(row, sample), right.load_vector(column, sample))
                for column in columns
                for row in rows
            ]

        partial_sums = _emit_accumulation_loop(builder, batch_size, LANE_COUNT, load_factors)

        # Reduce four accumulators at a time, so that they share the shuffles.
        if column_count == 4:
            for index, row in enumerate(rows):
                sums = _emit_horizontal_sums(builder, partial_sums[index::row_count])
                out.store_vector(sums, row, first_column)
            return
        for start in range(0, row_count, 4):
            sums = _emit_horizontal_sums(builder, partial_sums[start : start + 4])
            for lane, row in enumerate(rows[start : start + 4]):
                element = builder.extract_element(sums, cgutils.int32_t(lane))
                builder.store(element, out.get_element_pointer(row, first_column))

    def compute_tile(  # type: ignore[no-untyped-def]
        typing_context, out, left, right, first_row, first_column, batch_size
    ):
        return types.void(out, left, right, *[types.intp] * 3), emit_code

    return intrinsic(compute_tile)


@intrinsic
def permute_lanes(
    typing_context: Any, matrix: Any, row: Any, source: Any, destination: Any, lanes: Any
) -> Any:
    """Set matrix[row, destination + i] = matrix[row, source + lanes[i]], for i < `LANE_COUNT`.

    `lanes` is a contiguous int32 array. LLVM compiles this to one permutation instruction.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        matrix = _MatrixEmitter(context, builder, signature.args[0], arguments[0])
        row, source, destination = arguments[1:4]
        lane_array = context.make_array(signature.args[4])(context, builder, arguments[4])
        lane_type = ir.VectorType(cgutils.int32_t, LANE_COUNT)
        lanes = builder.load(builder.bitcast(lane_array.data, lane_type.as_pointer()), align=4)
        vector = matrix.load_vector(row, source)
        permuted = _ZEROS
        for index in map(cgutils.int32_t, range(LANE_COUNT)):
            element = builder.extract_element(vector, builder.extract_element(lanes, index))
            permuted = builder.insert_element(permuted, element, index)
        matrix.store_vector(permuted, row, destination)

    return types.void(matrix, types.intp, types.intp, types.intp, lanes), emit_code
