"""Operators that address a tensor's storage, which exists here only as what PyTorch's strides say it would hold."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from pumice.errors import LoweringError
from pumice.ir.index import Index, product, total
from pumice.ir.index_ranges import hint
from pumice.lowering.core.builder import Placed, current, require, result
from pumice.lowering.core.registry import aten, lowers, lowers_complex
from pumice.lowering.core.value import Complex, Value, generate
from pumice.lowering.ops.scatter import index_copy
from pumice.plan.dtypes import DType

Parts: TypeAlias = Value | Complex


def _by_parts(function: Callable[..., Value], *tensors: Parts) -> Parts:
    if isinstance(tensors[0], Value):
        return function(*tensors)
    return Complex(*(function(*(getattr(x, part) for x in tensors)) for part in ("real", "imag")))


def _memory_order(x: Placed) -> list[int] | None:
    """The axes from slowest to fastest, if the tensor fills a stretch of its storage."""
    order = sorted(range(len(x.strides)), key=lambda dim: -hint(x.strides[dim]))
    shape = [x.value.shape[dim] for dim in order]
    dense = all(n == 1 or x.strides[order[i]] == product(shape[i + 1 :]) for i, n in enumerate(shape))
    return order if dense else None


def _storage(*windows: tuple[Sequence[Index], Sequence[Index], Index]) -> tuple[Parts, Index]:
    """A stretch of the first argument's storage that holds each shape, strides and offset. Gives its start too."""
    spans = [
        (start, start + total((n - 1) * s for n, s in zip(shape, strides, strict=True)))
        for shape, strides, start in windows
    ]
    for x in reversed(current().views()):
        length, order = product(x.value.shape), _memory_order(x)
        bounds = [pair for first, last in spans for pair in ((x.offset, first), (last, x.offset + length - 1))]
        if order is not None and all(hint(small) <= hint(large) for small, large in bounds):
            for small, large in bounds:
                require(small, large, "as_strided reaches outside its tensor")
            return _by_parts(lambda part: part.permute(order).reshape((length,)), x.value), x.offset  # noqa: B023
    # The host could do no better, since it is given the elements alone.
    raise LoweringError(
        f"{current().origin} may address memory that is no element of its input. "
        "Call .contiguous() on that input first, or give the whole tensor that it is a view of."
    )


def _window(flat: Value, shape: Sequence[Index], strides: Sequence[Index], start: Index) -> Value:
    return flat.reindex(shape, lambda at: (start + total(i * s for i, s in zip(at, strides, strict=True)),))


@lowers(aten.as_strided.default, aten.as_strided_copy.default)
@lowers_complex(aten.as_strided.default, aten.as_strided_copy.default)
def as_strided(x: Parts, _size: object, strides: Sequence[Index], offset: Index | None) -> Parts:
    shape = result().shape
    if product(shape) == 0:
        return _by_parts(lambda part: generate(shape, part.dtype, lambda _: 0), x)
    first = current().views()[0].offset if offset is None else offset
    flat, start = _storage((shape, strides, first))
    return _by_parts(lambda part: _window(part, shape, strides, first - start), flat)


@lowers(aten.as_strided_scatter.default)
@lowers_complex(aten.as_strided_scatter.default)
def as_strided_scatter(x: Parts, values: Parts, _size: object, strides: Sequence[Index], offset: Index | None) -> Parts:
    if product(values.shape) == 0:
        return x
    own = current().views()[0]
    first = own.offset if offset is None else offset
    flat, start = _storage((values.shape, strides, first), (x.shape, own.strides, own.offset))
    places = _window(generate(flat.shape, DType.I32, lambda at: at[0]), values.shape, strides, first - start)

    def written(memory: Value, new: Value) -> Value:
        return _window(index_copy(memory, 0, places, new), x.shape, own.strides, own.offset - start)

    return _by_parts(written, flat, values)
