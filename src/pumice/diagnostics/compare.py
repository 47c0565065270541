"""How far a result is from PyTorch's."""

from dataclasses import dataclass

import torch

HALF = torch.finfo(torch.float16)
MASKED = 1e30  # Beyond this a number only stands for "minus infinity" in a mask.
_ROUNDING = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 6e-2}
_OUTLIER = 10  # One element may be off by this many tolerances of the largest.


@dataclass(frozen=True)
class Difference:
    """`relative` is the norm of the error over that of PyTorch's result; `fault` is empty if they agree."""

    max_abs: float = 0.0
    relative: float = 0.0
    fault: str = ""


def tolerance_for(precision: str | None, quantize: str | None = None) -> float:
    """The relative error that rounding alone explains, even in a deep network."""
    return max(_ROUNDING[precision or "fp32"], {None: 0.0, "int8": 5e-2, "int4": 0.3}[quantize])


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude, masks and NaNs aside."""
    magnitudes = tensor.double().abs()
    return float(torch.where(magnitudes < MASKED, magnitudes, 0).max()) if tensor.numel() else 0.0


def compare(got: object, want: object, tolerance: float) -> Difference:
    if got is None or want is None or isinstance(want, str):
        return Difference(fault="" if got == want else f"is {got!r}, not {want!r}")
    a, b = torch.as_tensor(got), torch.as_tensor(want)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return Difference(fault=f"is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}")
    if not b.numel():
        return Difference()
    if b.is_complex():
        a, b = torch.view_as_real(a.resolve_conj()), torch.view_as_real(b.resolve_conj())
    exact, unequal = not b.is_floating_point(), int((a != b).sum())
    tolerance = tolerance if exact else max(tolerance, 8 * torch.finfo(b.dtype).eps)
    a, b = a.double(), b.double()
    alike = (a == b) | (a.isnan() & b.isnan()) | ((b <= -MASKED) & (a <= -HALF.max))
    error = torch.where(alike, 0, (a - b).abs())
    if broken := int((~error.isfinite()).sum()):
        return Difference(torch.inf, torch.inf, f"has {broken} of {b.numel()} values wrongly infinite or NaN")
    max_abs, norm = float(error.max()), float(torch.where(b.abs() < MASKED, b, 0).norm())
    relative = float(error.norm()) / norm if norm else max_abs
    if exact:
        return Difference(max_abs, relative, f"differs in {unequal} of {b.numel()} values" if unequal else "")
    wrong = relative > tolerance or (norm and max_abs > _OUTLIER * tolerance * largest(b))
    return Difference(max_abs, relative, f"is off by {relative:.2g} of its norm" if wrong else "")
