"""Gives one kernel to nodes that differ only in where in their tensors they work.

A loop in Python leaves such nodes: each turn reads its own row of the input, and writes its own of the result. The
offsets become sizes, which each dispatch is told.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from pumice.ir.forms import form_of
from pumice.ir.graph import Graph, Node, Store, Tensor
from pumice.ir.index import INT32_MAX, Free, Index, Symbol, free, polynomial, symbols, terms
from pumice.ir.index_ranges import hint, interval
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load
from pumice.ir.shared_bindings import shares_bindings
from pumice.plan.target import Limits, Target

_FEW = 3  # So many kernels are left apart, as those for a query, a key and a value are.
_SIZES = 8  # Push constants that are kept for dynamic sizes.

_Stream = tuple[Tensor, Free]
"""Accesses to one tensor that go by the same variables, and so keep their distances. An update counts as its base."""


def share_kernels(graph: Graph, target: Target) -> Graph:
    shifts = {node: _shifts(node) for node in graph.nodes if _may_share(node, target.limits)}
    roughly = _grouped({node: (node.size, len(node.reads), len(node.stores)) for node in shifts})
    shared: dict[Node, Node] = {}
    for nodes in (x for x in roughly if len({tuple(shifts[node].values()) for node in x}) > _FEW):
        bare = {node: _moved(node, {x: -shift for x, shift in shifts[node].items()}) for node in nodes}
        intact = (x for x in nodes if _shifts(bare[x]) == dict.fromkeys(shifts[x], 0))  # Rewriting may simplify.
        for family in _grouped({node: form_of(bare[node]).key for node in intact}):
            rows = [[shifts[node][x] for x in _shifts(bare[node])] for node in family]
            if len(set(map(tuple, rows))) > _FEW:
                shared.update(zip(family, _with_offsets([bare[x] for x in family], rows, target.limits), strict=False))
    return graph.with_nodes(shared.get(node, node) for node in graph.nodes)


def _grouped(keys: Mapping[Node, Hashable]) -> list[list[Node]]:
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node, key in keys.items():
        groups[key].append(node)
    return list(groups.values())


def _may_share(node: Node, limits: Limits) -> bool:
    """The host must know its offsets, and must not have to work out the windows of its pieces from them."""
    if not node.stores or node.counts:
        return False
    bounded = (x for x in node.reads + node.writes if all(size.high < INT32_MAX for size in symbols(x.numel)))
    return all(interval(x.numel)[1] * x.dtype.itemsize <= limits.buffer_range for x in bounded)


def _shifts(node: Node) -> dict[_Stream, Index]:
    """The least part of each stream's offsets that no variable is in."""
    found: dict[_Stream, Index] = {}
    accesses: list[Load | Store] = [*node.loads, *node.stores]
    for access in accesses:
        fixed = polynomial({atoms: scale for atoms, scale in terms(access.index[0]) if all(x.is_size for x in atoms)})
        found[_stream(access)] = min(found.get(_stream(access), fixed), fixed, key=hint)
    return found


def _stream(access: Load | Store) -> _Stream:
    base = access.base if isinstance(access, Store) else None
    return base or access.tensor, free(access.index[0])


def _moved(node: Node, shifts: Mapping[_Stream, Index]) -> Node:
    def index(access: Load | Store) -> tuple[Index]:
        return (access.index[0] + shifts.get(_stream(access), 0),)

    if all(shift == 0 for shift in shifts.values()):
        return node
    node = node.rewritten(Rewriter(on_load=lambda x: Load(x.tensor, index(x))))
    return node.replace(stores=tuple(dataclasses.replace(x, index=index(x)) for x in node.stores))


def _with_offsets(family: Sequence[Node], rows: Sequence[Sequence[Index]], limits: Limits) -> Iterator[Node]:
    """`rows` has the shift of each node's streams. Nothing is yielded if the push constants might run out."""
    columns = list(zip(*rows, strict=True))
    # A shift is counted in the units that all have in common, so that accesses stay as aligned as they were.
    units = {
        at: math.gcd(*(scale for x in column for _, scale in terms(x)))
        for at, column in enumerate(columns)
        if len(set(column)) > 1
    }
    windows = len(family[0].reads + family[0].writes) if shares_bindings(limits) else 0
    if 2 * len(units) + windows + _SIZES > limits.push_constant_bytes // 4:
        return
    names = {}
    for number, (at, unit) in enumerate(units.items()):
        lows, highs = zip(*(interval(x // unit) for x in columns[at]), strict=True)
        low, high = max(min(lows), -INT32_MAX), min(max(highs), INT32_MAX)
        names[at] = Symbol(f"#offset{number}", low, high, hint(columns[at][0] // unit))
    for node, row in zip(family, rows, strict=True):
        shifts = (names[at] * units[at] if at in names else shift for at, shift in enumerate(row))
        offsets = tuple((name, row[at] // units[at]) for at, name in names.items())
        yield _moved(node, dict(zip(_shifts(node), shifts, strict=True))).replace(offsets=offsets)
