"""What a graph writes to in place, and which of those writes need more than functionalization."""

import itertools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.aten.origins import origin_of

_RESHAPES = {"reshape", "reshape_as", "flatten", "ravel"}
_READ_STRIDES = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "sym_stride"}
_OWN_LAYOUT = {"contiguous", "linear", "matmul", "mm", "addmm", "bmm", "embedding", "sym_size"}
_TYPICAL = 8  # For a size that depends on data.
_COUNTED = 1 << 22
WRAPPERS = {"wrap_with_set_grad_enabled", "wrap_with_autocast"}


class Writes:
    def __init__(self, module: fx.GraphModule) -> None:
        self._source: dict[fx.Node, fx.Node] = {}  # What each view, or result of a write, may share memory with.
        self._position: dict[fx.Node, int] = {}
        self._writes: list[tuple[fx.Node, fx.Node]] = []  # The operator, and what it writes to.
        self._read(module)

    def _read(self, module: fx.GraphModule) -> None:
        returned: dict[fx.Node, Any] = {}
        for node in module.graph.nodes:
            self._position[node] = len(self._position)
            if getattr(node.target, "__name__", "") in WRAPPERS:
                body = module.get_submodule(next(x.target for x in node.all_input_nodes if x.op == "get_attr"))
                assert isinstance(body, fx.GraphModule)
                pairs = zip(body.graph.find_nodes(op="placeholder")[::-1], node.args[::-1], strict=False)
                self._source.update((inner, outer) for inner, outer in pairs if isinstance(outer, fx.Node))
                self._read(body)
                returned[node] = body.graph.output_node().args[0]
            elif node.target is operator.getitem:
                whole, number = node.args
                if whole in returned and isinstance(returned[whole][number], fx.Node):
                    self._source[node] = returned[whole][number]
                elif whole in self._source:
                    self._source[node] = whole
            elif isinstance(node.target, private.OpOverload):
                schema = private.schema(node.target)
                given = dict(zip((x.name for x in schema.arguments), node.args, strict=False)) | node.kwargs
                for argument in (x for x in schema.arguments if x.alias_info):
                    for tensor in (x for x in pytree.tree_leaves(given.get(argument.name)) if isinstance(x, fx.Node)):
                        if argument.alias_info.is_write and torch.Tag.inplace_view not in node.target.tags:
                            self._writes.append((node, tensor))
                        if any(result.alias_info for result in schema.returns):
                            self._source.setdefault(node, tensor)

    def _chain(self, node: fx.Node) -> Iterator[fx.Node]:
        """The node, and each that it is a view of."""
        yield node
        while node in self._source:
            yield (node := self._source[node])

    def _root(self, node: fx.Node) -> fx.Node:
        return list(self._chain(node))[-1]

    @property
    def written(self) -> set[str]:
        """The names of the placeholders that are written to."""
        return {root.name for _, tensor in self._writes if (root := self._root(tensor)).op == "placeholder"}

    @property
    def mutable(self) -> set[fx.Node]:
        """Each write, and every node that may share memory with what is written."""
        roots = {self._root(tensor) for _, tensor in self._writes}
        return {node for node in self._position if self._root(node) in roots} | {node for node, _ in self._writes}

    def strides_that_matter(self) -> set[str]:
        """The names of the placeholders whose strides can change what the graph does."""
        families: dict[fx.Node, list[fx.Node]] = {self._root(tensor): [] for _, tensor in self._writes}
        for node in self._position:
            families.get(self._root(node), []).append(node)
        waiting = [view for family in families.values() for view in family if self._copying_shows(view, family)]
        waiting += (node for node in self._position if _name(node) in _READ_STRIDES)
        waiting, found = [node.all_input_nodes[0] for node in waiting], set()
        while waiting:  # Most operators lay out their result as their arguments are.
            if (node := waiting.pop()) not in found and _name(node) not in _OWN_LAYOUT:
                found.add(node)
                waiting += [self._source[node]] if node in self._source else node.all_input_nodes
        return {node.name for node in found if node.op == "placeholder" and node not in self._source}

    def _copying_shows(self, view: fx.Node, family: list[fx.Node]) -> bool:
        """Whether strides decide if this is a view or a copy, and one side is written while the other is wanted."""
        if not _may_copy(view):
            return False
        beyond = {node for node in family if view in self._chain(node)}
        for write, tensor in self._writes:
            if tensor in family and self._position[write] > self._position[view]:
                others = [node for node in family if (node in beyond) != (tensor in beyond)]
                lasts = family[0].op == "placeholder" and tensor in beyond
                if lasts or any(self._position[user] >= self._position[write] for x in others for user in x.users):
                    return True
        return False

    @contextmanager
    def made_safe(self) -> Iterator[None]:
        """Functionalization undoes `unfold` as a gradient would: it adds overlaps, and zeroes what is not covered."""
        unfolds = {}
        for write, tensor in self._writes:
            for view in self._chain(tensor):
                # A write to a part of an expanded tensor is undone rightly, if that part has no repeats.
                if _overlaps(view) if _name(view) in ("unfold", "as_strided") else view is tensor and _repeats(view):
                    where, made = origin_of(write), origin_of(view)
                    raise LoweringError(
                        f"{where} writes through {made}, whose elements "
                        "overlap. Write to the tensor itself, by slices or with index_put_."
                    )
                if _name(view) == "unfold":
                    unfolds[view] = view.target
        _retarget(dict.fromkeys(unfolds, windows))
        try:
            yield
        finally:
            _retarget(unfolds)


def _retarget(targets: dict[fx.Node, Any]) -> None:
    for node, target in targets.items():
        node.target = target
    for module in {node.graph.owning_module for node in targets}:
        assert module is not None
        module.recompile()


def windows(x: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    """`unfold` as other views. `as_strided` is the last resort, since it cannot be written to if `x` is a view."""
    view = x.unfold(dim, size, step)
    if x.dim():
        dim, count = dim % x.dim(), view.shape[dim % x.dim()]
        if step == size or statically_known_true(count * step <= x.shape[dim]):
            rows: torch.Tensor = x.narrow(dim, 0, count * step).unflatten(dim, (count, step))
            return rows.narrow(dim + 1, 0, size).movedim(dim + 1, -1)
    return x.as_strided(view.shape, view.stride(), view.storage_offset())


def _name(node: fx.Node) -> str:
    return str(node.target.overloadpacket.__name__) if isinstance(node.target, private.OpOverload) else ""


def hint(size: Any) -> int:
    """Its value in the example."""
    found: int | None = size.node.hint if isinstance(size, torch.SymInt) else size
    return _TYPICAL if found is None else found


def _hints(sizes: Any) -> list[int]:
    return list(map(hint, sizes))


def _may_copy(node: fx.Node) -> bool:
    if _name(node) in _RESHAPES:  # Only merging dimensions can need a copy.
        shapes = (_hints(x.meta["val"].shape) for x in (node.all_input_nodes[0], node))
        old, new = (set(itertools.accumulate(shape, operator.mul)) for shape in shapes)
        return not old - {1} <= new
    formats = (x for x in (*node.args, *node.kwargs.values()) if isinstance(x, torch.memory_format))
    return _name(node) == "contiguous" or (_name(node) == "to" and any(x != torch.preserve_format for x in formats))


def _repeats(view: fx.Node) -> bool:
    example = view.meta.get("val")
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided or 0 in _hints(example.shape):
        return False
    return any(n > 1 and not s for s, n in zip(_hints(example.stride()), _hints(example.shape), strict=True))


def _overlaps(view: fx.Node) -> bool:
    example = view.meta["val"]
    axes = sorted((s, n) for s, n in zip(_hints(example.stride()), _hints(example.shape), strict=True) if n > 1)
    spans = itertools.accumulate(((n - 1) * s for s, n in axes), initial=0)
    if 0 in _hints(example.shape) or all(s > span for (s, _), span in zip(axes, spans, strict=False)):
        return False
    count = math.prod(n for _, n in axes)  # The axes interleave, and may still miss each other.
    return count > _COUNTED or np.unique(sum(np.ix_(*(np.arange(n) * s for s, n in axes)))).size < count
