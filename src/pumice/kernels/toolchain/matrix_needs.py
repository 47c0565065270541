"""Which of a target's matrix shapes a SPIR-V module multiplies."""

from collections.abc import Iterable

from pumice.kernels.toolchain.spirv import Op, instructions
from pumice.plan.dtypes import DType
from pumice.plan.target import MatrixShape

_TYPE_MATRIX = 4456  # OpTypeCooperativeMatrixKHR
_LEFT, _RIGHT, _SUMS = range(3)


def matrix_shapes(spirv: bytes, offered: Iterable[MatrixShape]) -> tuple[MatrixShape, ...]:
    """Those for whose operands and sums it declares types."""
    scalars: dict[int, tuple[bool, int, bool]] = {}  # Whether it is a float, its bytes, and whether it has an encoding.
    constants: dict[int, int] = {}
    declared = set()
    for op, operands in instructions(spirv):
        if op in (Op.TYPE_INT, Op.TYPE_FLOAT):
            scalars[operands[0]] = op == Op.TYPE_FLOAT, operands[1] // 8, op == Op.TYPE_FLOAT and len(operands) > 2
        elif op == Op.CONSTANT:
            constants[operands[1]] = operands[2]
        elif op == _TYPE_MATRIX:
            declared.add((scalars[operands[1]], *(constants[name] for name in operands[3:6])))
        elif op == Op.FUNCTION:
            break

    def has(dtype: DType, rows: int, columns: int, use: int) -> bool:
        return ((dtype.is_float, dtype.itemsize, dtype is DType.BF16), rows, columns, use) in declared

    return tuple(
        x
        for x in offered
        if has(x.operand, x.m, x.k, _LEFT) and has(x.operand, x.k, x.n, _RIGHT) and has(x.accumulator, x.m, x.n, _SUMS)
    )
