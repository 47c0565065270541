"""The verifier rejects a graph that breaks any one rule, and only in the stages where that rule holds."""

import pytest
import torch

import pumice
from pumice.ir import ops
from pumice.ir.graph import NEXT_RESULT, RESULT, SCORE, STATUS, Graph, Loops, Role, Softmax, Stage, Store
from pumice.ir.index import Var
from pumice.ir.scalar import Load
from pumice.ir.verify import InvalidGraph, verify
from pumice.passes import pipeline
from pumice.plan.dtypes import DType
from pumice.plan.target import Limits
from tests.ir.graphs import NEW_STATE, OUT, STATE, A, B, X, copy, index_check, loop, product, tensor
from tests.support import as_module

EVERY, UNCUT = set(Stage), set(Stage) - {Stage.CUT}
IN_PLACE, FLAT = EVERY - {Stage.FUNCTIONAL}, {Stage.FLAT, Stage.CUT}
AXIS = Var(8)
PAIR = RESULT * NEXT_RESULT
SQUARE, HUGE = tensor("square", Role.INPUT, (4, 2)), tensor("huge", Role.INPUT, (1 << 26,))


def halves(first, second):
    return [copy(A, X, extent=first), copy(A, X, extent=second, at=lambda i: i + 4), copy(OUT, A)]


def even(_, n):
    return ops.less(n % 2, 1)


# The nodes, the stages in which they are wrong, and what is then said.
GRAPHS = {
    "a copy": ([copy(A, X), copy(OUT, A)], set(), ""),
    "a product": ([product()], set(), ""),
    "an update of state": ([loop(NEW_STATE, lambda i: STATE[i,] + X[i,], base=STATE)], set(), ""),
    "an axis twice": ([Loops(axes=(AXIS, AXIS), stores=(Store(OUT, (AXIS,), X[AXIS,]),))], EVERY, "has the axes"),
    "an extent that varies": ([copy(OUT, X, extent=AXIS)], EVERY, "which is no size"),
    "too few indices": ([loop(OUT, lambda i: Load(X, ()))], EVERY, "0 indices for x"),
    "another node's variable": ([loop(OUT, lambda i: X[AXIS,])], EVERY, "in its store to out"),
    "a variable in a look-up": ([copy(OUT, X, at=lambda i: ops.to_index(X[AXIS,], 8))], EVERY, "in its store to out"),
    "a result outside a template": ([loop(OUT, lambda i: RESULT)], EVERY, "{result} in its store"),
    "a score in a product": ([product(SCORE)], EVERY, "{score} in its store"),
    "a column in the left operand": ([product(left=lambda m, n, k: X[n + k,])], EVERY, "in its a"),
    "an unconverted store": ([loop(OUT, lambda i: X[i,] < 0.0)], EVERY, "bool, not float32, for out"),
    "a number for a guard": ([copy(OUT, X, guard=lambda i: X[i,])], EVERY, "for a guard"),
    "floats in an integer product": ([product(precision=DType.I8)], EVERY, "for an operand"),
    "a scale on floats": ([product(scale=ops.const(2, DType.F32))], EVERY, "not integers"),
    "a read of an output": ([copy(OUT, X), copy(A, OUT)], EVERY, "reads the output"),
    "a write to an input": ([copy(X, STATE)], EVERY, "writes the input"),
    "state out of place": ([copy(NEW_STATE, X)], EVERY, "without starting from it"),
    "a base of another shape": ([copy(A, X, base=tensor("short", shape=(4,)))], EVERY, "another shape"),
    "a read that comes first": ([copy(OUT, A), copy(A, X)], EVERY, "before it is complete"),
    "a read of nothing": ([copy(OUT, A)], EVERY, "nothing writes"),
    "half a tensor": ([copy(OUT, X, extent=4)], EVERY, "4 stores for 8 elements"),
    "two writers": (halves(4, 4), UNCUT, "shares the writing of a"),
    "writers that overlap": (halves(8, 4), EVERY, "shares the writing|12 stores for 8"),
    "a read between writers": ([*halves(4, 4)[::2], halves(4, 4)[1]], EVERY, "before it is complete"),
    "a part": ([copy(OUT, tensor("part", Role.INPUT, part_of=HUGE))], UNCUT, "has a part"),
    "a pair that is not declared": ([product(PAIR, even)], EVERY, "{next_result} in its store"),
    "a pair": ([product(PAIR, even, paired=True)], UNCUT, "might yet be cut"),
    "a transposed pair": ([product(PAIR, lambda m, n: even(n, m), paired=True)], EVERY, "is paired"),
    "a softmax": (
        [Softmax(axes=(AXIS,), along=AXIS, logit=X[AXIS,], stores=(Store(OUT, (AXIS,), RESULT),))],
        IN_PLACE,
        "is no kernel",
    ),
    "an update from a neighbour": ([loop(NEW_STATE, lambda i: STATE[7 - i,], base=STATE)], IN_PLACE, "elsewhere"),
    "an input for a base": ([copy(A, X, base=X)], IN_PLACE, "overwrites the input"),
    "old state read late": ([copy(NEW_STATE, X, base=STATE), copy(OUT, STATE)], IN_PLACE, "memory holds new"),
    "a base read late": ([copy(A, X), copy(B, X, base=A), copy(OUT, A)], IN_PLACE, "memory holds b"),
    "state that ignores a check": ([index_check(), copy(NEW_STATE, X, base=STATE)], IN_PLACE, "a check has failed"),
    "state that heeds it": (
        [index_check(), copy(NEW_STATE, X, base=STATE, guard=lambda i: ops.eq(STATUS[0,], 0))],
        set(),
        "",
    ),
    "two dimensions": ([loop(OUT, lambda i: SQUARE[i // 2, i % 2])], FLAT, "of shape"),
    "more than a binding": ([copy(OUT, HUGE)], {Stage.CUT}, "larger than a binding"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_rules(name):
    nodes, wrong_in, message = GRAPHS[name]
    for stage in EVERY - wrong_in:
        verify(Graph(tuple(nodes), stage=stage), Limits())
    for stage in wrong_in:
        with pytest.raises(InvalidGraph, match=message):
            verify(Graph(tuple(nodes), stage=stage), Limits())


@pytest.mark.parametrize(
    ("each_pass", "error", "message"),
    [("0", pumice.LoweringError, "nothing writes. That is a bug in Pumice"), ("1", InvalidGraph, "after forget_one")],
)
def test_a_broken_pass_is_caught(monkeypatch, each_pass, error, message):
    def forget_one(graph):
        return graph.with_nodes(graph.nodes[1:])

    monkeypatch.setattr(pipeline, "orient_products", forget_one)
    monkeypatch.setenv("PUMICE_CHECK_PASSES", each_pass)
    with pytest.raises(error, match=message):
        pumice.compile(as_module(lambda x: x @ x @ x), (torch.ones(8, 8),))
