"""How Slang spells the IR's types, constants and primitives."""

import math
import struct
from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.scalar import Apply, Const
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_TYPES = {
    DType.BOOL: "bool",
    DType.I32: "int",
    DType.U32: "uint",
    DType.I64: "i64",
    DType.F32: "float",
    DType.F64: "double",
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "eq": "==", "lt": "<", "le": "<="}
_WRAPS = {DType.U8: "({} & 255)", DType.I8: "({} << 24 >> 24)", DType.I16: "({} << 16 >> 16)"}
_ROUNDS = {DType.F16: "math::round_to_half({})", DType.BF16: "math::round_to_bfloat16({})"}


def type_name(dtype: DType) -> str:
    """The type of a register. Narrow values are held in 32 bits."""
    return _TYPES[ops.computed_in(dtype)]


def literal(constant: Const) -> str:
    value, dtype = constant.value, ops.computed_in(constant.dtype)
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype is DType.F64:
        return "asdouble({:#x}u, {:#x}u)".format(*struct.unpack("<II", struct.pack("<d", value)))
    if dtype is DType.F32:
        plain = math.isfinite(value) and (1e-30 < abs(value) < 1e30 or constant.text == "0.0")
        return f"({value!r}f)" if plain else f"asfloat({struct.unpack('<I', struct.pack('<f', value))[0]:#x}u)"
    if dtype is DType.I64:
        return f"from_words({value % 2**32:#x}u, {(value >> 32) % 2**32:#x}u)"
    if dtype is DType.U32:
        return f"{value}u"
    return f"({value})" if value > -(2**31) else "int(0x80000000u)"


def primitive(node: Apply, operands: Sequence[str], target: Target) -> str:
    op, dtype = node.op, node.arguments[-1].dtype
    a, b = operands[0], operands[-1]
    match op:
        case "select":
            return f"select({', '.join(operands)})"
        case "cast" if node.dtype is DType.I64 and ops.computed_in(dtype) is DType.I32:
            return widened(a, target)
        case "cast":
            return _conversion(a, dtype, node.dtype)
        case "narrow":  # Rounded when it is stored, by whatever rule the device has.
            return a
        case "signed_byte":
            return f"(int({a}) & 255) - 128"
        case "bitcast":
            return f"bit_cast<{type_name(node.dtype)}>({a})"
        case "sub" if a == b and dtype.is_float:  # Slang folds x - x to zero, which is wrong for inf and NaN.
            return f"{a} + -{a}"
        case "mul" if target.software and ops.const(0, DType.F32) in node.arguments:
            # lavapipe folds a product with a literal zero, and loses its NaN or its sign.
            bits = f"asuint({b if node.arguments[0] is ops.const(0, DType.F32) else a})"
            return f"asfloat(select(({bits} & 0x7f800000u) == 0x7f800000u, 0x7fc00000u, {bits} & 0x80000000u))"
        case "mul" | "div" if target.software and dtype.is_float and ops.const(0, dtype) in node.arguments:
            # lavapipe takes x * 0 and 0 / x for zero even where they are NaN, but not so for a negative zero.
            zero = node.arguments.index(ops.const(0, dtype))
            a, b = (literal(ops.const(-0.0, dtype)) if i == zero else x for i, x in enumerate(operands))
            return f"-({a} {'*' if op == 'mul' else '/'} {b})"
        case "and" | "or" | "xor" if dtype is DType.BOOL:
            return f"{a} != {b}" if op == "xor" else f"{op}({a}, {b})"
        case "neg":
            return f"-{a}"
        case "not":
            return f"!{a}" if dtype is DType.BOOL else f"~{a}"
        case "shl" | "shr":
            return f"{a} {'<<' if op == 'shl' else '>>'} {b}"
        case "div" if target.software or not dtype.is_float:
            return f"{a} / {b}"
        case "isnan" | "abs":
            return f"{op}({a})"
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    native = op in ("min", "max") and not dtype.is_float
    return f"{'' if native else 'math::'}{op}({', '.join(operands)})"


def widened(value: str, target: Target) -> str:
    """An int as an int64. Mesa 22 narrows a comparison wrongly if it can see that one side was widened."""
    return f"from_words(uint({value}), uint(({value}) >> 31))" if target.software else f"i64({value})"


def _conversion(value: str, source: DType, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return f"{value} != {literal(ops.const(0, source))}"
    if source is DType.BOOL:
        return f"select({value}, {literal(ops.const(1, dtype))}, {literal(ops.const(0, dtype))})"
    if type_name(source) != type_name(dtype):
        value = f"{type_name(dtype)}({value})"
    return (_WRAPS | _ROUNDS).get(dtype, "{}").format(value)
