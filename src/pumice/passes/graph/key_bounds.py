"""Works out, on the device, where each query's mask begins and ends, so that attention skips the keys outside.

That is what makes a cache cost what it holds and not what it could hold, and what skips padding, the far side
of a causal mask and what lies before a sliding window. It also finds the keys that the mask leaves alone, where
attention need not read it. One small reduction serves every layer that has the same mask.
"""

from collections.abc import Callable, Iterator

from pumice.ir import ops
from pumice.ir.graph import ALL_KEYS, NO_KEYS, SCORE, Attention, Graph, Loops, Node, Role, Store, Tensor
from pumice.ir.index import CommonAxes, Div, Expr, Index, Var
from pumice.ir.index_ranges import at_most, interval, maximum
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Apply, Const, Load, Scalar, walk
from pumice.ir.shared_bindings import bindings_needed
from pumice.plan.dtypes import DType
from pumice.plan.target import Target
from pumice.weights.questions import Values, question

_FEWEST_KEYS = 192  # Kernels take in about this many at a time.
_GAP = 1e30  # No product of a query and a key makes up for a mask this much lower than another.
_DEEPEST = 8  # Operators between a mask's constant and its use.


def bound_keys(graph: Graph, target: Target) -> Graph:
    common = CommonAxes()
    known: dict[tuple[Scalar, Scalar, Var], Tensor] = {}
    nodes: list[Node] = []

    def bounded(node: Attention, mask: Scalar) -> Attention:
        batch, i, _ = node.axes
        plain, untouched = _without_mask(node.score) if i.extent != 1 else (SCORE, ops.FALSE)  # A step has no need.
        heads, clears = _heads_alike(ops.where(untouched, 0.0, mask), batch), untouched is not ops.FALSE
        b, row, key = common((batch.extent // heads, i.extent, node.j.extent))
        mask, untouched = map(Rewriter({batch: b * heads, i: row, node.j: key}), (mask, untouched))
        at = {axis: index for axis, index in ((b, batch // heads), (row, i)) if axis in mask.free | untouched.free}
        if (mask, untouched, key) not in known:
            axes = (*at, which := Var(3))
            tensor = Tensor(f"visible{len(known)}", tuple(x.extent for x in axes), DType.I32)
            first, end = _ends_of(mask, key)
            later = ops.where(ops.less(which, 2), end, _end_of_clear(untouched, key, first) if clears else NO_KEYS)
            store = Store(tensor, axes, ops.where(ops.less(which, 1), first, later))
            nodes.append(Loops(axes=axes, stores=(store,), origins=node.origins, pinned=True))
            known[mask, untouched, key] = tensor
        hidden, visible, clear = (known[mask, untouched, key][*at.values(), number] for number in range(3))
        return node.replace(hidden=hidden, visible=visible, clear=clear if clears else NO_KEYS, plain=plain)

    for node in graph.nodes:
        if isinstance(node, Attention) and interval(node.j.extent)[1] > _FEWEST_KEYS and _has_room(node, target):
            mask = _mask_in(node.score)
            if mask is not None and node.j in mask.free and _is_mask(mask, node, graph):
                nodes.append(bounded(node, mask))
                continue
        nodes.append(node)
    return graph.with_nodes(nodes)


def unbound_few_keys(graph: Graph, target: Target) -> Graph:
    """Calls with few keys do not wait for bounds, as a static program would not. A cache is seldom that short."""

    def ways(node: Node) -> Iterator[Node]:
        if isinstance(node, Attention) and node.visible is not ALL_KEYS and node.when == 1 and not node.overwrites:
            few = at_most(node.j.extent, _FEWEST_KEYS)
            if isinstance(few, Expr) and not target.software and all(x.role is not Role.STATE for x in node.reads):
                yield node.replace(visible=ALL_KEYS, hidden=NO_KEYS, clear=NO_KEYS, when=few)
                node = node.replace(when=1 - few)
        yield node

    return graph.with_nodes(x for node in graph.nodes for x in ways(node))


def _has_room(node: Attention, target: Target) -> bool:
    """Whether a small temporary can be bound as well. Inputs that are too many will be copied together."""
    own = node.reads + node.writes
    needed = bindings_needed(node, (*own, Tensor("visible", (), DType.I32)), target)
    return needed <= max(target.limits.bindings, bindings_needed(node, own, target))


def _mask_in(score: Scalar) -> Scalar | None:
    """The score less the part that the product gives, if it can be taken apart so."""
    if SCORE not in score.free:
        return score
    match score:
        case Apply("select", (condition, chosen, otherwise)) if SCORE not in condition.free:
            a, b = _mask_in(chosen), _mask_in(otherwise)
            return None if a is None or b is None else ops.where(condition, a, b)
        case Apply("add", (left, right)):
            a, b = _mask_in(left), _mask_in(right)
            return None if a is None or b is None else a + b
    # What is left scales or squashes the product, unless it hides another mask.
    hides = any(isinstance(x, Load) or _is_low(x) for x in walk(score))
    return None if hides else ops.const(0, score.dtype)


def _without_mask(score: Scalar) -> tuple[Scalar, Scalar]:
    """A function of the product alone, and a condition under which the score is just that."""
    if score.free == {SCORE}:
        return score, ops.TRUE
    match score:
        case Apply("select", (condition, chosen, otherwise)) if SCORE not in condition.free:
            kept, condition = (chosen, condition) if SCORE in chosen.free else (otherwise, ~condition)
            plain, untouched = _without_mask(kept)
            return plain, untouched & condition
        case Apply("add", (left, right)) if (SCORE in left.free) != (SCORE in right.free):
            kept, term = (left, right) if SCORE in left.free else (right, left)
            plain, untouched = _without_mask(kept)
            return plain, untouched & ops.eq(term, 0.0)
    return SCORE, ops.FALSE


def _is_low(value: Scalar) -> bool:
    return isinstance(value, Const) and value.value <= -_GAP


@question(safe=(False, True))
def _has_low_values(values: Values) -> bool:
    return any(float(piece.min()) < -_GAP for piece in values.pieces())


def _is_mask(value: Scalar, node: Attention, graph: Graph) -> bool:
    """Whether this looks like a mask and not a mere bias. A wrong guess costs only time.

    Floats from the caller could be either. Where they give every score a term of its own they are taken for a bias,
    since searching them would take about as long as the attention.
    """
    batch, i, _ = node.axes
    for_every_score = {batch, i} <= value.free and _heads_alike(value, batch) == 1
    return _can_hide(value, graph, _DEEPEST, inputs_can=not for_every_score)


def _can_hide(value: Scalar, graph: Graph, depth: int, *, inputs_can: bool) -> bool:
    for step in walk(value):
        if isinstance(step, Load) and step.dtype.is_float:
            tensor, writer = step.tensor, graph.writer.get(step.tensor)
            if (inputs_can and tensor.role is Role.INPUT) or (tensor.data is not None and _has_low_values(tensor.data)):
                return True
            made = writer.stores[0].value if depth and isinstance(writer, Loops) else None
            if made is not None and _can_hide(made, graph, depth - 1, inputs_can=inputs_can):
                return True
        elif _is_low(step):
            return True
    return False


def _heads_alike(mask: Scalar, batch: Var) -> Index:
    """How many neighbours in the batch have one mask."""
    atoms = (x for step in walk(mask) for i in step.indices if isinstance(i, Expr) for x in (i, *i.operands))
    heads = next((x.right for x in atoms if isinstance(x, Div) and x.left is batch), 1)
    head = Var(heads)
    if batch.extent % heads != 0 or head in substitute(mask, {batch: Var(batch.extent // heads) * heads + head}).free:
        return 1
    return heads


def _ends_of(mask: Scalar, key: Var) -> tuple[Scalar, Scalar]:
    """The first key that has weight, and one past the last. Where all are masked alike they all have, as in PyTorch."""
    highest = ops.reduce("max", (key.extent,), lambda at: substitute(mask, {key: at[0]}))

    def is_hidden(at: Index) -> Scalar:
        return substitute(mask, {key: at}) < highest - _GAP

    end = ops.reduce("max", (key.extent,), lambda at: ops.where(is_hidden(at[0]), 0, ops.scalar(at[0] + 1, DType.I32)))
    return _earliest(key, lambda at: ~is_hidden(at)), end


def _end_of_clear(untouched: Scalar, key: Var, first: Scalar) -> Scalar:
    """Where the keys that the mask leaves alone end, if they begin at `first`. Neither search waits for another."""

    def is_clear(at: Index) -> Scalar:
        return substitute(untouched, {key: at})

    end = _earliest(key, lambda at: ~is_clear(at) & is_clear(maximum(at - 1, 0)))
    return ops.where(ops.eq(_earliest(key, is_clear), first), end, 0)


def _earliest(key: Var, found: Callable[[Index], Scalar]) -> Scalar:
    """Or the number of keys, if there is none."""
    return ops.reduce(
        "min", (key.extent,), lambda at: ops.where(found(at[0]), ops.scalar(at[0], DType.I32), key.extent)
    )
