"""Half precision, after the manner of autocast: half operands and storage, and float32 arithmetic.

A half is a float16 or a bfloat16. What can be seen not to fit one stays float32. Only float16 has a smaller range than
float32, so only for that are magnitudes estimated, and do kernels test what they narrow.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import torch

from pumice.ir import ops
from pumice.ir.chained import ChainedProduct
from pumice.ir.contents import (
    LARGEST_HALF,
    SMALLEST_NORMAL,
    fits_half,
    has_frail_column,
    has_frail_line,
    is_within,
    keeps_units,
)
from pumice.ir.graph import RESULT, STATUS, Attention, Graph, MatMul, Node, Role, Store, Tensor
from pumice.ir.handwritten import Handwritten
from pumice.ir.index import Expr
from pumice.ir.index_ranges import typical
from pumice.ir.magnitudes import HUGE, PACKED_LEVEL, WIDE, Magnitudes
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Apply, Const, Load, Reduce, Scalar, loads, walk
from pumice.ir.scalar_bounds import LARGEST_LEVEL, may_overflow
from pumice.ir.sensitivity import feeding, read_in_steps, spectra
from pumice.ir.shared_bindings import fits_bindings
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_LEVELS = {DType.U32: PACKED_LEVEL, DType.U8: PACKED_LEVEL, DType.I8: 64.0}  # Usual sizes. Float8 is held as int8.
_LARGE_TABLE = 1 << 16  # Elements. Smaller constants that only look-ups read are not worth their lost bits.
_ORDINARY = 2.0**-6  # An operand of this size or more counts as one, so that errors of estimate never add up.
_SMALL_PRODUCT = 1 << 22  # Multiplications. Its dispatch takes longer than they do.


def choose_half_products(graph: Graph, half: DType) -> Graph:
    """Marks the templates that take half operands, and stores their weights, and large tables, as halves."""
    magnitudes, spectral, stepped = Magnitudes(), spectra(graph), feeding(graph, read_in_steps)
    nodes: list[Node] = []
    halves: set[Tensor] = set()
    kept: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node, MatMul | Attention | ChainedProduct):
            exact = node.exact or any(x.tensor in spectral and RESULT in x.value.free for x in node.stores)
            fits = _constants_fit(node, half)
            if half is DType.F16:
                in_range, result = _judge_range(node, magnitudes)
                magnitudes.enter(node, WIDE if exact else result)
                fits &= in_range
            if fits and not exact and node.precision is DType.F32:
                node = node.replace(precision=half)
            plain = (x for operand in node.operands for x in plain_sources(operand))
            (halves if is_half(node) else kept).update(x for x in plain if x.role is Role.CONSTANT)
        else:
            if half is DType.F16:
                magnitudes.enter(node)
            for table in (load.tensor for load in node.loads if _is_large_table(load)):
                exact = node.exact or table in stepped or not (fits_half(table, half) and keeps_units(table, half))
                (kept if exact or has_frail_column(table, half) else halves).add(table)
        nodes.append(node)
    return stored_as_half(graph.with_nodes(nodes), {x for x in halves - kept if x.dtype is DType.F32}, half)


def _constants(operand: Scalar) -> tuple[list[Tensor], float]:
    """The floats among those that it reads, and the size of the packed levels that they scale, if any."""
    read = {load.tensor for load in loads(operand) if load.tensor.role is Role.CONSTANT}
    return [x for x in read if x.dtype.is_float], max((_LEVELS.get(x.dtype, 0.0) for x in read), default=0.0)


def _constants_fit(node: MatMul | Attention | ChainedProduct, half: DType) -> bool:
    # A faint row or column is usually a unit that died in training, so it is only worth float32 where that is free.
    small = isinstance(node, MatMul) and multiplications(node) <= _SMALL_PRODUCT
    return all(
        fits_half(x, half, level or 1) and not (small and has_frail_line(x, half))
        for constants, level in map(_constants, node.operands)
        for x in constants
    )


def _judge_range(node: MatMul | Attention | ChainedProduct, magnitudes: Magnitudes) -> tuple[bool, float]:
    """Whether float16 can be expected to hold the operands, and the magnitude of the result."""
    half, factors = True, []
    for operand in node.operands:
        size, (constants, level) = magnitudes.of(operand), _constants(operand)
        limit = LARGEST_HALF / (LARGEST_LEVEL if level else 1)
        if not all(is_within(x, limit) for x in constants) or _has_large_literal(operand):
            return False, WIDE
        half &= size == 0 or SMALLEST_NORMAL <= size < HUGE
        factors.append(size if size < _ORDINARY or constants else 1.0)
    if not isinstance(node, MatMul):
        return half, factors[-1]
    return half, math.prod(factors) * math.sqrt(typical(node.k.extent)) * magnitudes.of(node.scale)


def multiplications(node: MatMul) -> int:
    return math.prod(typical(x.extent) for x in (*node.axes, node.k))


def _is_large_table(load: Load) -> bool:
    table = load.tensor
    looked_up = any(isinstance(i, Expr) and i.lookups for i in load.index)
    large = table.data is not None and table.data.numel >= _LARGE_TABLE
    return looked_up and large and table.role is Role.CONSTANT and table.dtype is DType.F32


def store_halves(graph: Graph, half: DType, target: Target, *, trains: bool = False) -> Graph:
    """After fusion: halves in memory wherever a template would round the value anyway, or is about to.

    So a residual stream, and anything that a norm sums or that becomes a coordinate, stays float32. So does whatever
    a kernel would have to narrow with no binding to spare for reporting an overflow. In a graph that `trains`, only
    operands are decided here.
    """
    operands = {x for node in graph.nodes if is_half(node) for value in node.operands for x in plain_sources(value)}
    exact = {x for node in graph.nodes for x in read_exactly(node)}
    halves: set[Tensor] = set()
    for node in reversed(graph.nodes):
        for store in node.stores:
            tensor = store.tensor
            if tensor.role is not Role.TEMPORARY or tensor.dtype is not DType.F32 or store.base or tensor in exact:
                continue
            readers = graph.readers.get(tensor, ())
            on_the_way = not trains and is_half(node) and all(_only_feeds(reader, halves) for reader in readers)
            wanted = tensor in operands or (on_the_way and is_tame(store.value, half))
            if wanted and (half is DType.BF16 or can_report(node, store, target)):
                halves.add(tensor)

    def reporting(node: Node) -> Node:
        reports = half is DType.F16 and is_half(node) and any(map(may_overflow, node.operands))
        return node.replace(precision=DType.F32) if reports and not fits_bindings(node, target) else node

    return graph.with_nodes(map(reporting, stored_as_half(graph, halves, half).nodes))


def can_report(node: Node, store: Store, target: Target) -> bool:
    narrowed = dataclasses.replace(store, value=ops.narrow(store.value))
    return fits_bindings(node.replace(stores=tuple(narrowed if x is store else x for x in node.stores)), target)


def store_state_as_half(segments: Sequence[Graph], half: DType) -> list[Graph]:
    """Halves for the state, such as a cache, that nothing in a whole program reads but half-precision templates."""
    nodes = [node for graph in segments for node in graph.nodes]
    rounded: set[Tensor] = set()
    exact: set[Tensor] = set()
    for node in nodes:
        operands = node.operands if is_half(node) else ()
        plain = {x for value in operands for x in plain_sources(value)}
        elsewhere = {load.tensor for load in loads(*node.expressions[len(operands) :])}
        rounded.update(x.whole for x in plain)
        exact.update(x.whole for x in elsewhere | ({load.tensor for load in node.loads} - plain))
    states = (x for x in rounded - exact if x.role is Role.STATE and x.dtype is DType.F32 and not x.grows)
    wholes = {x: _halved(x, half) for x in states if fits_half(x, half)}
    parts = {x for node in nodes for x in node.reads + node.writes if x.whole in wholes}
    halves = {x: dataclasses.replace(x, dtype=half, data=None, part_of=wholes[x.whole]) for x in parts}
    return [_with_halves(_with_finite_state(graph) if half is DType.F16 else graph, halves) for graph in segments]


def _with_finite_state(graph: Graph) -> Graph:
    """After an overflow, state gets zeros for infinities and NaNs. A later call may mask those, but 0 * NaN is NaN."""
    unspoilt = ops.eq(STATUS[(3,)], 0)
    states = {x.whole for node in graph.nodes for x in node.writes if x.role is Role.STATE and x.dtype.is_float}
    finite = {x for x in states if not x.held and is_within(x, math.inf)}  # The others mean their infinities.

    def cleaned(store: Store) -> Store:
        if store.tensor.whole not in finite:
            return store
        keep = (ops.apply("abs", ops.cast(store.value, ops.computed_in(store.value.dtype))) < math.inf) | unspoilt
        return dataclasses.replace(store, value=ops.where(keep, store.value, 0))

    def guarded(node: Node) -> Node:
        if all(x.role is not Role.STATE for x in node.writes):
            return node
        node = node.replace(stores=tuple(map(cleaned, node.stores)))
        return node.replace(reports=STATUS in node.reads)

    return graph.with_nodes(map(guarded, graph.nodes))


def is_half(node: Node) -> bool:
    return isinstance(node, MatMul | Attention | ChainedProduct) and node.precision in (DType.F16, DType.BF16)


def plain_sources(operand: Scalar) -> list[Tensor]:
    if isinstance(operand, Apply) and operand.op == "select":
        return [tensor for choice in operand.arguments[1:] for tensor in plain_sources(choice)]
    return [operand.tensor] if isinstance(operand, Load) else []


def read_exactly(node: Node) -> list[Tensor]:
    sensitive = [x for step in walk(*node.expressions) for x in read_in_steps(step)]
    sensitive += node.operands if not is_half(node) else ()
    sensitive += [node.weight] if isinstance(node, ChainedProduct) else ()  # It subtracts a peak from a logit.
    read_back = node.writes if isinstance(node, Handwritten) else ()
    return [*(load.tensor for load in loads(*sensitive)), *node.overwrites, *read_back]


def _only_feeds(reader: Node, halves: set[Tensor]) -> bool:
    sums = any(isinstance(x, Reduce) and x.kind == "add" for x in walk(*reader.expressions))
    return bool(reader.writes) and halves.issuperset(reader.writes) and not sums


def is_tame(value: Scalar, half: DType, ordinary: Collection[Tensor] = ()) -> bool:
    """Whether it is a template's result with no more than a bias and an activation: no mask, tiny factor or power."""
    if _has_large_literal(value) or any(x.tensor not in ordinary and _may_be_mask(x) for x in loads(value)):
        return False
    if half is DType.BF16:
        return True
    if Magnitudes().of(value) < SMALLEST_NORMAL:
        return False
    return not (
        isinstance(value, Apply) and value.op in ("exp", "pow", "div", "mul") and len(set(value.arguments)) == 1
    )


def _has_large_literal(value: Scalar) -> bool:
    literals = (x.value for x in walk(value) if isinstance(x, Const) and x.dtype.is_float)
    return any(LARGEST_HALF < abs(x) < math.inf for x in literals)


def _may_be_mask(load: Load) -> bool:
    tensor = load.tensor
    return tensor.dtype.is_float and (tensor.role is not Role.CONSTANT or not is_within(tensor, LARGEST_HALF))


def stored_as_half(graph: Graph, tensors: set[Tensor], half: DType) -> Graph:
    return _with_halves(graph, {x: _halved(x, half) for x in tensors})


def _halved(tensor: Tensor, half: DType) -> Tensor:
    return dataclasses.replace(tensor, dtype=half, data=tensor.data and tensor.data.to(getattr(torch, half.value)))


def _with_halves(graph: Graph, halves: Mapping[Tensor, Tensor]) -> Graph:
    def widened(load: Load) -> Scalar:
        return ops.cast(Load(halves[load.tensor], load.index), DType.F32) if load.tensor in halves else load

    def narrowed(store: Store) -> Store:
        if store.tensor not in halves:
            return store
        tensor, base = halves[store.tensor], store.base and halves[store.base]
        return dataclasses.replace(store, tensor=tensor, value=ops.narrow(store.value, tensor.dtype), base=base)

    def converted(node: Node) -> Node:
        if halves.keys().isdisjoint(node.reads + node.writes):
            return node
        node = node.rewritten(Rewriter(on_load=widened))
        return node.replace(stores=tuple(map(narrowed, node.stores)))

    return graph.with_nodes(map(converted, graph.nodes))
