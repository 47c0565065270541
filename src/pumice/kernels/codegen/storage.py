"""How kernels reach memory: tensors are 32-bit words, read and written one, two or four at a time.

Narrow types are unpacked from words, so only a store of less than a word needs a device's 8- and 16-bit features.
A tensor may lie in a buffer or in an image, and nothing outside this file can tell.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pumice.ir.graph import Node, Tensor
from pumice.ir.shared_bindings import group_tensors
from pumice.kernels.launch import Binding
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature, Target

WIDEST = 16
"""Bytes in the widest load or store."""

_UNITS = {16: "uint4", 8: "uint2", 4: "uint", 2: "uint16_t", 1: "uint8_t"}
_FORMATS = {16: "rgba32ui", 8: "rgba16ui", 4: "r32ui"}
_CHANNELS = {16: "uint4({})", 8: "images::quarters(uint2({}))", 4: "uint4({}, 0, 0, 0)"}
_NARROW_STORES = {2: (Feature.STORAGE16, Feature.INT16), 1: (Feature.STORAGE8, Feature.INT8)}
_DECODE = {
    DType.BOOL: "({} & 255u) != 0u",
    DType.U8: "int({} & 255u)",
    DType.I8: "int({} << 24) >> 24",
    DType.I16: "int({} << 16) >> 16",
    DType.F16: "unpackHalf2x16ToFloat({}).x",
    DType.BF16: "asfloat({} << 16)",
    DType.I32: "int({})",
    DType.U32: "{}",
    DType.F32: "asfloat({})",
    DType.I64: "from_words({}, {})",
    DType.F64: "asdouble({}, {})",
}
_ENCODE = {
    DType.BOOL: ("select({}, 1u, 0u)",),
    DType.U8: ("uint({})",),
    DType.I8: ("(uint({}) & 255u)",),
    DType.I16: ("(uint({}) & 65535u)",),
    DType.F16: ("packHalf2x16(float2({}, 0))",),
    DType.BF16: ("(asuint({}) >> 16)",),
    DType.I32: ("uint({})",),
    DType.U32: ("{}",),
    DType.F32: ("asuint({})",),
    DType.I64: ("uint({})", "uint({} >> 32)"),
    DType.F64: ("uint(bit_cast<uint2>({}).x)", "uint(bit_cast<uint2>({}).y)"),
}


def unit_type(size: int) -> str:
    return _UNITS[size]


def decode(dtype: DType, words: Sequence[str]) -> str:
    """An element from its words. A narrow one is in the low bits, with anything above it."""
    return _DECODE[dtype].format(*words)


def encode(dtype: DType, elements: Sequence[str]) -> list[str]:
    """The words that hold some neighbouring elements."""
    parts = [form.format(element) for element in elements for form in _ENCODE[dtype]]
    count, bits = max(4 // dtype.itemsize, 1), 8 * dtype.itemsize
    if dtype is DType.F16 and len(elements) > 1:
        return [f"packHalf2x16(float2({a}, {b}))" for a, b in zip(elements[::2], elements[1::2], strict=True)]
    words = (parts[i : i + count] for i in range(0, len(parts), count))
    return [" | ".join(f"{part} << {i * bits}" if i else part for i, part in enumerate(word)) for word in words]


@dataclass
class _Slot:
    number: int
    tensors: dict[Tensor, None] = field(default_factory=dict)
    writes: bool = False
    views: dict[str, None] = field(default_factory=dict)
    texel: int = 0  # Its bytes, if the binding is an image.


class Storage:
    """One kernel's bindings. Each is made when it is first used, with a view for each type it is used as."""

    def __init__(self, node: Node, target: Target, push: Callable[[Tensor], str]) -> None:
        self._target, self._push = target, push
        self._aliases = {store.tensor: store.base for store in node.stores if store.base}
        self._texels = dict(node.images)
        buffers = dict.fromkeys(x for x in node.reads + node.writes if x not in self._texels)
        groups = group_tensors(node, buffers, target.limits)
        self._shared = {tensor: group[0] for group in groups if len(group) > 1 for tensor in group}
        self._slots: dict[Tensor, _Slot] = {}
        self.narrowest_stores: dict[Tensor, int] = {}

    def has_own_binding(self, tensor: Tensor) -> bool:
        return self._aliases.get(tensor, tensor) not in self._shared

    def view(self, tensor: Tensor, element: str, *, writes: bool = False) -> str:
        """The memory of a tensor that has a binding of its own, as a buffer of any Slang type."""
        assert self.has_own_binding(tensor) and tensor not in self._texels
        self.narrowest_stores[tensor] = 0  # The caller may do anything, so it must stay in a buffer.
        return self._view(self._aliases.get(tensor, tensor), element, writes)

    def _view(self, tensor: Tensor, element: str, writes: bool) -> str:
        slot = self._slots.setdefault(self._shared.get(tensor, tensor), _Slot(len(self._slots)))
        slot.writes |= writes
        slot.views[element] = slot.tensors[tensor] = None
        return _view_name(slot, element)

    def _unit(self, tensor: Tensor, size: int, unit: str, *, writes: bool) -> str:
        tensor = self._aliases.get(tensor, tensor)
        start = f"{self._push(tensor)} * {WIDEST // size} + " if tensor in self._shared else ""
        return f"{self._view(tensor, _UNITS[size], writes)}[{start}{unit}]"

    def _image(self, tensor: Tensor, *, writes: bool) -> str:
        slot = _Slot(len(self._slots), {tensor: None}, writes, texel=self._texels[tensor])
        return f"image{self._slots.setdefault(tensor, slot).number}"

    def read(self, tensor: Tensor, size: int, unit: str) -> str:
        """The tensor's `unit`-th run of `size` bytes, which is 4, 8 or 16."""
        if texel := self._texels.get(tensor):
            return f"images::load{size}<{texel}>({self._image(tensor, writes=False)}, {unit})"
        return self._unit(tensor, size, unit, writes=False)

    def write(self, tensor: Tensor, size: int, unit: str, words: Sequence[str]) -> list[str]:
        self.narrowest_stores[tensor] = min(size, self.narrowest_stores.get(tensor, size))
        if texel := self._texels.get(tensor):
            assert size >= texel
            image, count, step = self._image(tensor, writes=True), size // texel, texel // 4
            values = (_CHANNELS[texel].format(", ".join(words[i * step : (i + 1) * step])) for i in range(count))
            return [f"{image}[images::texel_at(({unit}) * {count} + {i})] = {x};" for i, x in enumerate(values)]
        if size >= 4 or self._target.has(*_NARROW_STORES[size]):
            return [f"{self._unit(tensor, size, unit, writes=True)} = {_UNITS[size]}({', '.join(words)});"]
        # Other threads own the rest of this word. Integer atomics give one result in any order.
        word = self._unit(tensor, 4, f"uint({unit}) / {4 // size}", writes=True)
        shift = f"(uint({unit}) % {4 // size} * {8 * size})"
        return [
            f"InterlockedAnd({word}, ~({256**size - 1}u << {shift}));",
            f"InterlockedOr({word}, {words[0]} << {shift});",
        ]

    def as_written(self, tensor: Tensor, at: str) -> list[str]:
        """The words of one element of a buffer, through the view that `write` uses for it."""
        size = tensor.dtype.itemsize
        if size < 4 and not self._target.has(*_NARROW_STORES[size]):
            word = self._unit(tensor, 4, f"uint({at}) / {4 // size}", writes=True)
            return [f"({word} >> (uint({at}) % {4 // size} * {8 * size}))"]
        unit = self._unit(tensor, size, at, writes=True)
        return [f"{unit}.x", f"{unit}.y"] if size == 8 else [unit if size == 4 else f"uint({unit})"]

    def declarations(self) -> Iterator[str]:
        if self._texels:
            yield "import images;"
        for slot in self._slots.values():
            if slot.texel:
                # Left to itself, Slang would guess a sampled image's format from its channels.
                layout, kind = (_FORMATS[slot.texel], "RWTexture2D") if slot.writes else ("unknown", "Texture2D")
                yield f'[[vk::binding({slot.number})]] [format("{layout}")] {kind}<uint4> image{slot.number};'
            for element in slot.views:
                kind = "RWStructuredBuffer" if slot.writes else "StructuredBuffer"
                yield f"[[vk::binding({slot.number})]] {kind}<{element}> {_view_name(slot, element)};"

    @property
    def bindings(self) -> tuple[Binding, ...]:
        return tuple(
            Binding(next(iter(x.tensors)), x.writes, tuple(x.tensors)[1:], bool(x.texel)) for x in self._slots.values()
        )


def _view_name(slot: _Slot, element: str) -> str:
    return f"buffer{slot.number}_{element}"
