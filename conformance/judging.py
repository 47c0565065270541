"""Whether a sample's results are right, by PyTorch's own standards."""

import dataclasses

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride

# (rtol, atol) where PyTorch's tests of its own compiler depart from those of assert_close.
_COMPILED = {torch.float32: (1.3e-5, 1.5e-5), torch.complex64: (1.3e-5, 1.5e-5)}
_ERROR_RATIO = 3  # As in torch._dynamo.utils.same: how much further from float64 than eager a compiler may be.
_COMPARING_VALUES = {None, "TestCommon", "TestUnaryUfuncs", "TestBinaryUfuncs", "TestReductions", "TestInductorOpInfo"}

_UNINITIALIZED = {"resize_", "resize_as_"}  # Besides those that OpInfo marks.
_ANY_OF_TIES = {"sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode"}


def is_defined(sample):
    """Whether PyTorch promises any particular values."""
    results, _, random = sample.eager
    if sample.op.name in _UNINITIALIZED:
        return results[0].numel() <= sample.leaves[0].numel()
    # PyTorch 2.11 does not mark them yet.
    return not (random or getattr(sample.op, "has_nondeterministic_output", "empty" in sample.op.name))


def tolerances(op, dtype):
    """The default for the dtype, or what the entry itself allows on a CPU or in every test, if that is more."""
    rtol, atol = _COMPILED.get(dtype) or default_tolerances(dtype)
    for info in op.decorators if rtol else ():
        if getattr(info, "device_type", None) in (None, "cpu") and getattr(info, "cls_name", None) in _COMPARING_VALUES:
            for decorator in getattr(info, "decorators", [info]):
                if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                    rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
                elif isinstance(decorator, precisionOverride):
                    atol = max(atol, decorator.d.get(dtype, 0))
    return rtol, atol


def fault(sample, results, arguments):
    """What is wrong with the results, and with the arguments as the call left them, or None."""
    expected, expected_arguments, _ = sample.eager
    if len(results) != len(expected):
        return f"{len(results)} results, not {len(expected)}"
    got, want = [*results, *arguments], [*expected, *expected_arguments]
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        if _form(a) != _form(b):
            return f"result {number} is {_form(a)}, not {_form(b)}"
    if not is_defined(sample):
        return None
    if sample.op.name in _ANY_OF_TIES:
        got, want = (_without_ties(sample, values) for values in (got, want))
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        if b is None:
            continue
        a, b = torch.as_tensor(a), torch.as_tensor(b)
        rtol, atol = tolerances(sample.op, b.dtype)
        try:
            torch.testing.assert_close(a, b, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            if not (rtol and _as_accurate(a, b, _in_float64(sample, number), rtol, atol)):
                return f"result {number}: {' '.join(str(error).split())}"
    return None


def _form(value):
    return (value.dtype, tuple(value.shape)) if isinstance(value, torch.Tensor) else type(value)


def _without_ties(sample, values):
    """Indices may point at any of equal elements, so they are judged by what they point at, and by being distinct."""
    (x, *args), kwargs = sample.arguments
    name, place = sample.op.name, 0 if sample.op.name == "argsort" else 1
    if kwargs.get("stable") or len(sample.eager[0]) <= place or x.dim() == 0 or x.numel() == 0:
        return values
    args = args[1:] if name in ("topk", "kthvalue") else args
    dim = kwargs.get("dim", args[0] if args else -1)
    indices = values[place] if values[place].dim() == x.dim() else values[place].unsqueeze(dim)
    inside = indices.clamp(0, x.shape[dim] - 1)
    sound = (inside == indices).all() & (indices.sort(dim).values.diff(dim=dim) != 0).all()
    picked = [*values[:place], x.gather(dim, inside)]
    if name == "topk" and not kwargs.get("sorted", args[2] if len(args) > 2 else True):
        picked = [value.sort(dim).values for value in picked]
    return [*picked, *values[place + 1 :], sound]


def _in_float64(sample, number):
    wide = {True: torch.complex128, False: torch.float64}
    tensors = sample.tensors()
    if not any(x.is_floating_point() or x.is_complex() for x in tensors):
        tensors[:1] = [x.double() for x in tensors[:1]]  # The operator promotes integers.
    tensors = [x.to(wide[x.is_complex()]) if x.is_floating_point() or x.is_complex() else x for x in tensors]
    leaves = [torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x for x in sample.leaves]
    sample = dataclasses.replace(sample, leaves=leaves)
    try:
        return torch.as_tensor([*sample(tensors), *tensors][number])
    except (RuntimeError, TypeError, IndexError):
        return None


def _as_accurate(got, want, exact, rtol, atol):
    """Eager rounds too. Where the two disagree, float64 says whether ours is any worse."""
    if exact is None or exact.shape != want.shape:
        return False
    got, want = got.to(exact.dtype), want.to(exact.dtype)
    close = [torch.isclose(got, other, rtol, atol, equal_nan=True) for other in (want, exact)]
    finite = got.isfinite() & want.isfinite() & exact.isfinite()
    disputed = ~(close[0] | close[1])
    if not disputed.any():
        return True
    # Errors are relative for large elements, so that one of those cannot excuse the rest.
    ours, theirs = (((x - exact).abs() / exact.abs().clamp(min=1))[finite].norm() for x in (got, want))
    return bool(finite[disputed].all() and ours <= _ERROR_RATIO * theirs)
