"""The options of a compilation, checked once."""

from dataclasses import dataclass
from typing import Any, Literal

from pumice.errors import LoweringError
from pumice.plan.dtypes import DType

_CHOICES: dict[str, tuple[object, ...]] = {
    "precision": (None, "fp32", "fp16", "bf16"),
    "quantize": (None, "int8", "int4"),
    "fallback": ("host", "error"),
    "storage": ("buffer", "texture"),
    "tune": (False, True),
}


@dataclass(frozen=True)
class Options:
    """See `pumice.compile` for what each means."""

    dynamic_shapes: Any = None
    precision: Literal["fp32", "fp16", "bf16"] | None = None
    quantize: Literal["int8", "int4"] | None = None
    fallback: Literal["host", "error"] = "host"
    host_ops: tuple[object, ...] = ()
    keep_fp32: tuple[object, ...] = ()
    targets: tuple[object, ...] = ("local",)  # Names, paths or Target objects.
    storage: Literal["buffer", "texture"] = "buffer"
    tune: bool = False
    device: Any = None
    fuse: bool = True  # Off only to test fusion against its absence.
    trains: bool = False  # The graph has a backward pass, and its state is weights.

    @property
    def half(self) -> DType | None:
        """The 16-bit type that float32 is narrowed to, if any."""
        return {"fp16": DType.F16, "bf16": DType.BF16}.get(self.precision or "")

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                allowed = ", ".join(map(repr, choices))
                raise LoweringError(f"{name}={getattr(self, name)!r} is not known. Use one of {allowed}.")
        if not self.targets:
            raise LoweringError('targets is empty. Leave it out, or name at least one, such as "local".')
