"""Recognises attention, however a model spells it: a product, any pointwise work, a softmax and a second product."""

from collections.abc import Callable, Iterator

from pumice.ir import ops
from pumice.ir.graph import (
    RESULT,
    SCORE,
    Attention,
    Graph,
    Loops,
    MatMul,
    Node,
    Softmax,
    Store,
    Tensor,
    define,
    joint_origins,
)
from pumice.ir.index import Index, Var, free
from pumice.ir.index_ranges import interval, typical
from pumice.ir.length import LONGEST_IN_TEMPLATE, length
from pumice.ir.nesting import is_tangled
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Apply, Load, ReduceKind, Scalar, loads
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_DEEPEST = 16  # Pointwise operators between the first product and the softmax.
_LONGEST_FUSED = 256  # Of a head. Past that, a workgroup holds so few queries that it mostly waits for keys.
_LONG = 1024  # Queries and keys that make two products worth their dispatches.
_MOST_STORED = 1 << 26  # Scores.


def recognise_attention(
    graph: Graph, target: Target, half: DType | None, has_template: Callable[[Node], bool]
) -> Graph:
    """Replaces the second product. The nodes before it are then dead, unless the model also returns the weights."""

    def fused(node: Node) -> Node:
        found = _match(node, graph) if isinstance(node, MatMul) else None
        if found is None or (on_matrix_units and _is_better_apart(found, target)):
            return node
        return found if has_template(found) else node

    on_matrix_units = half is not None and target.multiplying(half).fragment(DType.F16) is not None
    return graph.with_nodes(map(fused, graph.nodes))


def _is_better_apart(node: Attention, target: Target) -> bool:
    """So long a head does much work for each score that it stores. With a mask, one kernel could skip some."""
    batch, i, e = node.axes
    head, shortest = min(typical(node.d.extent), typical(e.extent)), min(typical(i.extent), typical(node.j.extent))
    most = min(_MOST_STORED, target.limits.buffer_range // DType.F32.itemsize)
    bounded = interval(batch.extent * i.extent * node.j.extent)[1] <= most
    return head > _LONGEST_FUSED and shortest >= _LONG and bounded and node.j not in node.score.free


def _match(second: MatMul, graph: Graph) -> Attention | None:
    i, j = second.axes[1], second.k
    weights = _through_copies(second.a, graph)
    softmax = graph.writer.get(weights.tensor) if isinstance(weights, Load) else None
    if not isinstance(weights, Load) or not isinstance(softmax, Softmax) or softmax.along.extent != j.extent:
        return None
    at = dict(zip(softmax.axes, weights.index, strict=True))
    if at[softmax.along] != j or any(j in free(index) for axis, index in at.items() if axis is not softmax.along):
        return None
    if weights.dtype is not DType.F32:
        return None
    ways = (_joined(*found, softmax, second) for found in _scores(substitute(softmax.logit, at), i, j, graph))
    return next(filter(None, ways), None)


def _joined(logit: Scalar, product: Load, first: MatMul, softmax: Softmax, second: MatMul) -> Attention | None:
    """Unless `first` is no product of queries and keys. One that makes a bias from relative positions is not."""
    (batch, i, _), j = second.axes, second.k
    d = Var(first.k.extent, "d")
    position: dict[Var, Index] = dict(zip(first.axes, product.index, strict=True)) | {first.k: d}
    query, key = substitute(first.a, position), substitute(first.b, position)
    if j in query.free:
        query, key = key, query
    plain = first.stores[0].value is RESULT and first.precision is not DType.I8
    if not (plain and query.free <= {batch, i, d} and key.free <= {batch, j, d}) or length(logit) > LONGEST_IN_TEMPLATE:
        return None
    return Attention(
        axes=second.axes,
        j=j,
        d=d,
        query=query,
        key=key,
        value=second.b,
        score=substitute(logit, {product: SCORE}),
        safe=softmax.safe,
        precision=first.precision if first.precision is second.precision else DType.F32,
        exact=first.exact or second.exact,
        stores=second.stores,
        origins=joint_origins(first, softmax, second),
    )


def _through_copies(value: Scalar, graph: Graph) -> Scalar:
    """Looks past roundings to half precision, which fused attention does in its own way."""
    while True:
        if isinstance(value, Apply) and value.op == "cast" and value.dtype.is_float:
            value = value.arguments[0]
        elif isinstance(value, Load) and (body := _definition(value, graph)) is not None:
            value = body
        else:
            return value


def _definition(load: Load, graph: Graph) -> Scalar | None:
    node = graph.writer.get(load.tensor)
    plain = isinstance(node, Loops) and node.is_definition and not node.pinned and not node.has_loops
    return node.at(load.index) if isinstance(node, Loops) and plain and not is_tangled(load) else None


def _scores(logit: Scalar, i: Var, j: Var, graph: Graph) -> Iterator[tuple[Scalar, Load, MatMul]]:
    """The logit written out as far back as each product that it comes from, the last first, with that one's load."""
    order, searched = graph.order, set[Tensor]()

    def search(value: Scalar, depth: int) -> Iterator[tuple[Scalar, Load, MatMul]]:
        made = [x for x in loads(value) if x.tensor in graph.writer and j in x.free and (i in x.free or i.extent == 1)]
        for load in sorted(made, key=lambda x: -order[graph.writer[x.tensor]]):
            if load.children:  # Looked up by position, so it is a bias, even if a product made it.
                continue
            if isinstance(node := graph.writer[load.tensor], MatMul):
                yield value, load, node
            body = _definition(load, graph) if depth and load.tensor not in searched else None
            searched.add(load.tensor)
            for inner, product, first in () if body is None else search(body, depth - 1):
                yield Rewriter({load: inner})(value), product, first

    return search(logit, _DEEPEST)


def expand_softmax(graph: Graph) -> Graph:
    """Says each remaining softmax in loops."""
    return graph.with_nodes(
        x for node in graph.nodes for x in (_expanded(node) if isinstance(node, Softmax) else [node])
    )


def _expanded(node: Softmax) -> list[Node]:
    result, nodes = node.stores[0].tensor, []
    rows = tuple(axis for axis in node.axes if axis is not node.along)

    def row_value(name: str, kind: ReduceKind, term: Scalar) -> Scalar:
        tensor = Tensor(f"{result}_{name}", tuple(axis.extent for axis in rows), term.dtype)
        whole = ops.reduce(kind, (node.along.extent,), lambda at: substitute(term, {node.along: at[0]}))
        nodes.append(define(tensor, rows, whole, node.origins))
        return tensor[rows]

    top = row_value("max", "max", node.logit)
    power = ops.apply("exp", node.logit - top)
    weight = power * (1 / row_value("sum", "add", power))
    if node.safe:
        weight = ops.where(ops.eq(top, -float("inf")), 0, weight)
    return [*nodes, Loops(axes=node.axes, stores=(Store(result, node.axes, weight),), origins=node.origins)]
