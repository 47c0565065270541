"""Narrow values as words. Those that were loaded as a word go on as that word, without being taken apart."""

from collections.abc import Sequence

from pumice.ir.packed import is_packed
from pumice.ir.scalar import Apply, Const, Scalar
from pumice.ir.scalar_bounds import may_overflow
from pumice.kernels.codegen import storage
from pumice.kernels.codegen.body import Body
from pumice.plan.dtypes import DType


def packed_halves(body: Body, values: Sequence[Scalar], dtype: DType = DType.F16) -> list[str]:
    """Each two floats, or the only one, as one word of float16 or bfloat16."""
    body.prepare(values)
    return [_word(body, values[i : i + 2], dtype) for i in range(0, len(values), 2)]


def packed_bytes(body: Body, values: Sequence[Scalar]) -> list[str]:
    """Each four int8 values as one word."""
    body.prepare(values)
    return [_word(body, values[i : i + 4], DType.I8) for i in range(0, len(values), 4)]


def _word(body: Body, values: Sequence[Scalar], dtype: DType) -> str:
    steps = [x for x in values if isinstance(x, Apply)]
    if len(steps) == len(values):
        operands = list(zip(*(x.arguments for x in steps), strict=False))
        if dtype.is_float and all(_only_moves(x, dtype) for x in steps):
            return _word(body, operands[0], dtype)
        if all(x.op == "select" for x in steps) and len(set(operands[0])) == 1:
            chosen, otherwise = (_word(body, each, dtype) for each in operands[1:])
            return f"select({body.names[operands[0][0]]}, {chosen}, {otherwise})"
        if all(x.op == "signed_byte" for x in steps) and (word := _loaded_word(body, operands[0], dtype)):
            return f"({word} ^ 0x80808080u)"
    if all(isinstance(x, Const) and x.text in ("0", "0.0") for x in values):
        return "0u"
    whole = len(values) * dtype.itemsize == 4 and all(x.dtype is dtype for x in values)
    word = _loaded_word(body, values, dtype) if whole else None
    return word or storage.encode(dtype, [_field_of(body, x, dtype) for x in values])[0]


def _field_of(body: Body, value: Scalar, dtype: DType) -> str:
    name: str = body.names[value]
    match value, dtype:
        case Apply("cast", (Scalar(dtype=DType.F32) as wide,), DType.F16), DType.F16:
            return str(body.names[wide]) if body.kernel.narrowing.packing_rounds else name
    if not dtype.is_float or _is_half(value, dtype):
        return name
    if dtype is DType.BF16:
        return f"math::round_to_bfloat16({name})"
    # These have so few bits that it does not matter how a device rounds them.
    packed = is_packed(value)
    coarse = packed or [x.dtype for x in value.operands] == [DType.BF16]
    return body.kernel.narrowing.converted(name, may_overflow=not packed and may_overflow(value), coarse=coarse)


def _is_half(value: Scalar, dtype: DType) -> bool:
    """Whether its register holds a number that a half can."""
    if isinstance(value, Apply) and _only_moves(value, dtype):
        return _is_half(value.arguments[0], dtype)
    if isinstance(value, Apply) and value.op == "select":
        return all(_is_half(x, dtype) for x in value.arguments[1:])
    return value.dtype is dtype or (isinstance(value, Const) and value.value == 0)


def _loaded_word(body: Body, values: Sequence[Scalar], dtype: DType) -> str | None:
    """The word whose fields these are, in their order."""
    fields = [_field(body, x) for x in values]
    word = fields[0][0]
    return word if fields == [(word, 8 * dtype.itemsize * i) for i in range(len(values))] else None


def _field(body: Body, value: Scalar) -> tuple[str | None, int]:
    """The word that a value's low bits come from, and their place in it."""
    match value:
        case Apply("shr", (Scalar(dtype=DType.U32) as word, Const() as bits)):
            return body.names[word], bits.value
        case Scalar(dtype=DType.U32):
            return body.names[value], 0
    found: tuple[str | None, int] = body.names.get((value, "word"), (None, 0))
    return found


def _only_moves(step: Apply, dtype: DType) -> bool:
    """Whether it is a conversion that leaves a value's half-precision bits as they are."""
    widens = step.op == "cast" and step.arguments[0].dtype is dtype and step.dtype in (DType.F32, DType.F64)
    return widens or (step.op == "narrow" and step.dtype is dtype)
