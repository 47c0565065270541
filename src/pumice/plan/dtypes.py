"""Element types, named as in PyTorch."""

from enum import Enum


class DType(Enum):
    BOOL = "bool"
    U8 = "uint8"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    U32 = "uint32"
    I64 = "int64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    # Complex values exist only at a program's edges. Inside, they are pairs of reals.
    C64 = "complex64"
    C128 = "complex128"

    @property
    def itemsize(self) -> int:
        return _ITEMSIZE[self]

    @property
    def is_float(self) -> bool:
        return self in _FLOATS

    @property
    def is_integer(self) -> bool:
        return self in _INTEGERS

    @property
    def is_complex(self) -> bool:
        return self in (DType.C64, DType.C128)

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__
    __hash__ = object.__hash__  # Enum's own is Python code, and every scalar expression is looked up by its type.


_FLOATS = (DType.F32, DType.F16, DType.BF16, DType.F64)
_INTEGERS = (DType.I32, DType.I64, DType.U8, DType.I8, DType.I16, DType.U32)
_ITEMSIZE = {
    DType.BOOL: 1,
    DType.U8: 1,
    DType.I8: 1,
    DType.I16: 2,
    DType.I32: 4,
    DType.U32: 4,
    DType.I64: 8,
    DType.F16: 2,
    DType.BF16: 2,
    DType.F32: 4,
    DType.F64: 8,
    DType.C64: 8,
    DType.C128: 16,
}
