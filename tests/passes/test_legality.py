"""The one test that every fuser asks."""

import functools

import pytest

from pumice.ir import ops
from pumice.ir.graph import RESULT, STATUS, Graph, Role, Stage, Store
from pumice.passes.fusion.legality import Fuser
from pumice.plan.target import Target
from tests.ir.graphs import NEW_STATE, OUT, STATE, A, B, C, X, copy, index_check, loop, product, tensor

TARGET = Target("least")
MAKE, USE, DIRECT = copy(A, X), copy(OUT, A), copy(OUT, X)
KEEPING = DIRECT.replace(stores=(*DIRECT.stores, Store(A, DIRECT.axes, X[DIRECT.axes])))
FROM_STATE, UPDATE = copy(A, STATE), copy(NEW_STATE, X, base=STATE)
CHECKED = copy(NEW_STATE, X, base=STATE, guard=lambda i: ops.eq(STATUS[0,], 0))
HALVES = copy(A, X, extent=4), copy(A, X, extent=4, at=lambda i: i + 4)
INPUTS = [tensor(f"x{i}", Role.INPUT) for i in range(4)]


def repeated(function, count, start):
    return functools.reduce(lambda value, _: function(value), range(count), start)


def sines(count, value):
    return repeated(lambda x: ops.apply("sin", x), count, value)


def shuffled(count, index):
    return repeated(lambda i: i // 3 + i % 3 * 5, count, index)


# The nodes; the kernel; which nodes are its host and move there; and whether that is allowed.
FUSIONS = {
    "a producer and its reader": ([MAKE, USE], DIRECT, 1, 0, True),
    "the reader comes forward": ([MAKE, copy(B, X), USE], DIRECT, 0, 2, True),
    "a later reader loses its tensor": ([MAKE, USE, copy(B, A)], DIRECT, 1, 0, False),
    "a later reader keeps it": ([MAKE, USE, copy(B, A)], KEEPING, 1, 0, True),
    "an earlier reader is passed": ([MAKE, copy(B, A), USE], KEEPING, 2, 0, False),
    "the reader passes its other producer": (
        [MAKE, copy(B, X), loop(OUT, lambda i: A[i,] + B[i,])],
        loop(OUT, lambda i: X[i,] + B[i,]),
        *(0, 2, False),
    ),
    "an output is lost": ([DIRECT, MAKE], MAKE, 1, 0, False),
    "a load is left": ([MAKE, USE], KEEPING.replace(stores=(KEEPING.stores[1], *USE.stores)), 1, 0, False),
    "one of two writers": ([*HALVES, USE], DIRECT, 2, 1, False),
    "both writers": ([*HALVES, USE], MAKE, 1, 0, False),
    "a guarded store": ([copy(A, X, guard=lambda i: ops.less(i, 4)), USE], DIRECT, 1, 0, False),
    "a store in place": ([copy(C, X), copy(A, X, base=C), USE], DIRECT, 2, 1, False),
    "state changes on the way": ([FROM_STATE, UPDATE, USE], copy(OUT, STATE), 2, 0, False),
    "state changes afterwards": ([FROM_STATE, USE, UPDATE], copy(OUT, STATE), 1, 0, True),
    "an update passes a reader": ([DIRECT, FROM_STATE, UPDATE], None, 0, 2, False),
    "an update joins a reader": ([FROM_STATE, UPDATE], None, 0, 1, False),
    "an update passes a check": ([DIRECT, index_check(), CHECKED], None, 0, 2, False),
    "an update passes neither": ([DIRECT, MAKE, UPDATE], None, 0, 2, True),
    "too many bindings": ([MAKE, USE], loop(OUT, lambda i: sum(x[i,] for x in INPUTS)), 1, 0, False),
    "a long kernel": ([MAKE, USE], loop(OUT, lambda i: sines(40, X[i,])), 1, 0, False),
    "no longer than it was": (
        [MAKE, loop(OUT, lambda i: sines(40, A[i,]))],
        loop(OUT, lambda i: sines(40, X[i,])),
        *(1, 0, True),
    ),
    "a short epilogue": ([MAKE, product()], product(sines(1, RESULT)), 1, 0, True),
    "a long epilogue": ([MAKE, product()], product(sines(8, RESULT)), 1, 0, False),
    "a tangled index": ([MAKE, USE], loop(OUT, lambda i: X[shuffled(20, i),]), 1, 0, False),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_fusions(name):
    nodes, kernel, host, moved, allowed = FUSIONS[name]
    host, moved = nodes[host], nodes[moved]
    kernel = kernel or host.replace(stores=host.stores + moved.stores)
    fuser = Fuser(Graph(tuple(nodes), stage=Stage.CUT), TARGET)
    assert fuser.fuse(kernel, host, [moved]) == allowed
    fused = [kernel if node is host else node for node in nodes if node is not moved]
    assert list(fuser.graph.nodes) == (fused if allowed else nodes)


@pytest.mark.parametrize(
    ("node", "stage", "allowed"),
    [
        (MAKE, Stage.FUNCTIONAL, True),
        (MAKE, Stage.IN_PLACE, False),
        (copy(A, X, pinned=True), Stage.FUNCTIONAL, False),
        (copy(A, X, base=STATE), Stage.FUNCTIONAL, False),
    ],
)
def test_copies(node, stage, allowed):
    assert Fuser(Graph((node, USE), stage=stage), TARGET).fuse(DIRECT, USE, copied=[node]) == allowed
