"""The two matrix products of a layer: which tiles cover them, and in which order."""

from .compiler import FloatArray, compile_kernel
from .tiles import LANE_COUNT, create_matmul_tile, create_transposed_tile

# AVX-512 has 32 vector registers, and AVX2 has 16. A tile leaves four or more for its operands.
_HAS_32_REGISTERS = LANE_COUNT == 16

_TILE_HEIGHT = 6
_TILE_VECTOR_COUNT = 4 if _HAS_32_REGISTERS else 2
_TILE_WIDTH = _TILE_VECTOR_COUNT * LANE_COUNT
_compute_tile = create_matmul_tile(_TILE_HEIGHT, _TILE_VECTOR_COUNT)
_compute_narrow_tile = create_matmul_tile(8, 1)
_compute_row_tile = create_matmul_tile(1, 8, clamps_samples=True)

_TRANSPOSED_TILE_HEIGHT = 4 if _HAS_32_REGISTERS else 3
_compute_transposed_tile = create_transposed_tile(_TRANSPOSED_TILE_HEIGHT, 4)
_compute_column_tile = create_transposed_tile(8, 1)

# Up to this many rows, as in a critic's output, computing them one by one is faster than a tile.
_MAX_SEPARATE_ROW_COUNT = 2

# One operand is read in blocks of this many rows, which stay in the cache as the other is scanned.
_BLOCK_HEIGHT = 264
_TRANSPOSED_BLOCK_HEIGHT = 24


@compile_kernel
def multiply(
    out: FloatArray, left: FloatArray, right: FloatArray, batch_size: int, epilogue: int
) -> None:
    """Compute out = epilogue(left @ right), in the first `batch_size` columns.

    `left` may have any strides. `batch_size` is a multiple of `LANE_COUNT`.
    """
    height = len(left)
    if height <= _MAX_SEPARATE_ROW_COUNT:
        for sample in range(0, batch_size, 8 * LANE_COUNT):
            for row in range(height):
                _compute_row_tile(out, left, right, row, sample, batch_size, epilogue)
        return
    tiled_size = batch_size - batch_size % _TILE_WIDTH
    for block_start in range(0, height, _BLOCK_HEIGHT):
        block_stop = min(block_start + _BLOCK_HEIGHT, height)
        for sample in range(0, tiled_size, _TILE_WIDTH):
            for row in range(block_start, block_stop, _TILE_HEIGHT):
                _compute_tile(out, left, right, row, sample, batch_size, epilogue)
    for sample in range(tiled_size, batch_size, LANE_COUNT):
        for row in range(0, height, 8):
            _compute_narrow_tile(out, left, right, row, sample, batch_size, epilogue)


@compile_kernel
def multiply_transposed(
    out: FloatArray, left: FloatArray, right: FloatArray, batch_size: int
) -> None:
    """Compute out = left @ right.T, which sums over the first `batch_size` columns of both."""
    height, width = out.shape
    if height <= _MAX_SEPARATE_ROW_COUNT:
        transposed = out.T
        for column in range(0, width, 8):
            for row in range(height):
                _compute_column_tile(transposed, right, left, column, row, batch_size)
        return
    tiled_width = width - width % 4
    for block_start in range(0, height, _TRANSPOSED_BLOCK_HEIGHT):
        block_stop = min(block_start + _TRANSPOSED_BLOCK_HEIGHT, height)
        for column in range(0, tiled_width, 4):
            for row in range(block_start, block_stop, _TRANSPOSED_TILE_HEIGHT):
                _compute_transposed_tile(out, left, right, row, column, batch_size)
        for column in range(tiled_width, width):
            for row in range(block_start, block_stop, 8):
                _compute_column_tile(out, left, right, row, column, batch_size)
