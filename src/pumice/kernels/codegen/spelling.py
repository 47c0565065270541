"""How Slang spells the IR's types, constants and primitives."""

import math
import struct
from collections.abc import Iterator, Sequence

from pumice.ir import ops
from pumice.ir.scalar import Apply, Const, Scalar
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature, Target

_TYPES = {
    DType.BOOL: "bool",
    DType.I32: "int",
    DType.U32: "uint",
    DType.I64: "i64",
    DType.F32: "float",
    DType.F64: "double",
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "eq": "==", "lt": "<", "le": "<="}
_INFIX["accumulate"] = "+"
_ARITHMETIC = ("add", "sub", "mul", "mad")
# Mesa splits a multiply-add on Adreno, and on AMD before RDNA 2.
_FUSING_FAMILIES = ("nvidia", "nvk", "apple", "xe", "xe2")
_FLUSHING_FAMILIES = ("", "phone", "adreno", "mali")  # They may take a subnormal half for zero.
_WRAPS = {DType.U8: "({} & 255)", DType.I8: "({} << 24 >> 24)", DType.I16: "({} << 16 >> 16)"}
_ROUNDS = {DType.F16: "math::round_to_half({})", DType.BF16: "math::round_to_bfloat16({})"}


def preamble(target: Target) -> Iterator[str]:
    """The modules that these spellings call, and what `math.slang` asks about the device."""
    yield "import math;"
    yield f"import int64_{'native' if target.has(Feature.INT64) else 'pairs'};"
    known = {
        "DIVIDES_EXACTLY": target.software,
        "FUSES_MAD": target.family in _FUSING_FAMILIES,
        "KEEPS_EDGES": target.family not in ("", "software", "desktop", "phone"),
    }
    yield from (f"export static const bool {name} = true;" for name, holds in known.items() if holds)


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
        case "narrow":  # Rounded when it is stored.
            return a
        case "signed_byte":
            return f"(int({a}) & 255) - 128"
        case "level":
            return f"math::level({', '.join(operands[:3])})"
        case "from_words":
            return f"from_words(uint({a}), uint({b}))"
        case "bitcast" if node.dtype is DType.F16:
            flushes = target.family in _FLUSHING_FAMILIES
            return f"math::from_half(uint({a}))" if flushes else f"unpackHalf2x16ToFloat(uint({a})).x"
        case "bitcast":
            return f"bit_cast<{type_name(node.dtype)}>({a})"
        case "sub" if a == b and dtype.is_float:  # Compilers fold these three to zero, even where they are NaN.
            return f"abs(math::times_zero({a}))"
        case "mul" if dtype.is_float and ops.const(0, dtype) in node.arguments:
            return f"math::times_zero({b if isinstance(node.arguments[0], Const) else a})"
        case "div" if dtype.is_float and node.arguments[0] is ops.const(0, dtype):
            return f"select(abs({b}) > {a}, math::copysign({a}, {b}), {literal(ops.const(math.nan, dtype))})"
        case "div" if dtype.is_float and node.arguments[1] is ops.const(0, dtype):  # lavapipe leaves it undefined.
            return f"{a} * {literal(ops.const(math.inf, dtype))}"
        case "add" if target.software and dtype.is_float and ops.const(0, dtype) in node.arguments:
            zero, other = (a, b) if isinstance(node.arguments[0], Const) else (b, a)
            return f"select({other} == {zero}, {zero}, {other})"  # lavapipe drops the sum, and -0.0 keeps its sign.
        case "add" | "sub" | "mul" if dtype is DType.F32 and _could_be_merged(node):
            return f"math::exact_{op}({a}, {b})"
        case "and" | "or" | "xor" if dtype is DType.BOOL:
            return f"{a} != {b}" if op == "xor" else f"{op}({a}, {b})"
        case "neg":
            return f"-{a}"
        case "not":
            return f"!{a}" if dtype is DType.BOOL else f"~{a}"
        case "shl" | "shr":
            return f"{a} {'<<' if op == 'shl' else '>>'} {b}"
        case "div" if dtype in (DType.I32, DType.I64):
            return f"{'math::' if dtype is DType.I32 else ''}quotient({a}, {b})"
        case "div" if not dtype.is_float:
            return f"{a} / {b}"
        case "isnan" | "abs":
            return f"{op}({a})"
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    native = op in ("min", "max") and not dtype.is_float
    return f"{'' if native else 'math::'}{op}({', '.join(operands)})"


def _could_be_merged(node: Apply) -> bool:
    """Whether a driver could change a sum or a product by simplifying it together with an operand.

    PyTorch rounds after each operator, and x * s - max(x * s) must be zero. So a sum is never fused with a product or
    regrouped, constants are never combined, and a zero is never folded.
    """
    sources = [x for argument in node.arguments for x in _sources(argument)]
    arithmetic = [x for x in sources if isinstance(x, Apply) and x.op in _ARITHMETIC]
    if node.op != "mul":
        return bool(arithmetic) or any(isinstance(x, Const) and x.value == 0 for x in node.arguments)
    return any(map(_is_plainly_zero, sources)) or (_has_constant(node) and any(map(_has_constant, arithmetic)))


def _sources(value: Scalar, depth: int = 3) -> Iterator[Scalar]:
    """What a value is once a driver has seen through signs and choices."""
    if depth and isinstance(value, Apply) and value.op in ("neg", "abs", "select"):
        for argument in value.arguments[value.op == "select" :]:
            yield from _sources(argument, depth - 1)
    else:
        yield value


def _is_plainly_zero(value: Scalar) -> bool:
    """Or is a mask, and so plainly zero in places."""
    is_mask = isinstance(value, Apply) and value.op == "cast" and value.arguments[0].dtype is DType.BOOL
    return is_mask or (isinstance(value, Const) and value.value == 0)


def _has_constant(node: Apply) -> bool:
    return any(isinstance(x, Const) for x in node.arguments)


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
