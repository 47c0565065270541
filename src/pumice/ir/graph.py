"""The graph of one method: tensors, and the nodes that write them. `verify` has the rules of each stage."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cached_property
from typing import Any, ClassVar, Self

from pumice.ir import ops
from pumice.ir.algebra import flatten
from pumice.ir.index import INT32_MAX, Counted, Expr, Index, Shape, Symbol, Var, product
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Fold, Load, Placeholder, Reduce, Scalar, walk
from pumice.plan.dtypes import DType
from pumice.plan.model import STATUS_BYTES, Origin
from pumice.plan.tree import Tree
from pumice.weights.recipes import Recipe

RESULT = Placeholder("result", DType.F32)
"""In a template's stores: what the template computed for this position."""

NEXT_RESULT = Placeholder("next_result", DType.F32)
"""In a paired product's stores: what it computed for the next column."""

SCORE = Placeholder("score", DType.F32)
"""In `Attention.score`: the plain dot product of a query and a key."""

PEAK, WEIGHTS = Placeholder("peak", DType.F32), Placeholder("weights", DType.F32)
"""In an attention's stores: a finite number near the row's highest score, and the sum of exp(score - PEAK) along it."""

NO_KEYS, ALL_KEYS = ops.const(0, DType.I32), ops.const(INT32_MAX, DType.I32)
UNSCALED = ops.const(1, DType.F32)


class Stage(IntEnum):
    """How far a graph has come on its way to dispatches."""

    FUNCTIONAL = 0  # Tensors are values, each made by one store. A base is only what a store starts from.
    IN_PLACE = 1  # A store overwrites its base, which nothing reads afterwards.
    FLAT = 2  # Every tensor has one dimension.
    CUT = 3  # Tensors are parts that fit a binding, and several nodes may write one.

    def __str__(self) -> str:
        return self.name.lower().replace("_", "-")


class Role(Enum):
    TEMPORARY = "temporary"
    INPUT = "input"  # Comes from the host, as an argument or a host call's result does, or is held.
    OUTPUT = "output"  # Goes to the host, or is held. Kernels only write it.
    CONSTANT = "constant"
    STATE = "state"  # A mutable buffer, as the call finds it. If held, what a loop carries, as the turn finds it.
    STATUS = "status"


@dataclass(frozen=True)
class HostForm:
    """A tensor as the host sees it, which for a complex tensor or a Python number is not as kernels do."""

    dtype: DType
    shape: Shape
    number: bool = False
    size: Index | None = None  # What a number equals.


class Held:
    """Device memory in which one stage leaves a row-major tensor for later ones. Each has its own `Tensor` for it."""

    def tensor(self, shape: Sequence[Index], dtype: DType, role: Role, name: str = "held") -> Tensor:
        return Tensor(name, tuple(shape), dtype, role, grows=True, held=self)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: DType
    role: Role = Role.TEMPORARY
    data: Recipe | None = None  # Of a constant, or the initial state.
    host: HostForm | None = None  # Of whatever the host holds.
    part_of: Tensor | None = None  # The tensor whose memory this is a run of, if not its own.
    start: Index = 0  # Where that run begins, in elements.
    pieces: tuple[Tensor, ...] = ()  # A constant may have no data of its own, and be these laid end to end.
    origin: Origin | None = None  # The operator that a temporary is the result of.
    grows: bool = False  # State that each method knows by name and gives a shape. Its memory is as large as any asks.
    held: Held | None = None

    @property
    def whole(self) -> Tensor:
        return self.part_of or self

    @cached_property
    def numel(self) -> Index:
        return product(self.shape)

    def __getitem__(self, index: Sequence[Index]) -> Load:
        return Load(self, tuple(0 if extent == 1 else i for i, extent in zip(index, self.shape, strict=True)))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Count(Tensor):
    """Holds a `Counted` size. Whatever mentions that size reads this, so no pass may put another in its place."""


STATUS = Tensor("status", (STATUS_BYTES // 4,), DType.U32, Role.STATUS)
"""Its first word is zero until a check fails."""


@dataclass(frozen=True)
class Store:
    """`tensor[index] = value` where `guard` holds. No two positions of a node may write one element.

    With a `base`, the tensor takes over that tensor's memory, so what is not written keeps its old value.
    """

    tensor: Tensor
    index: tuple[Index, ...]
    value: Scalar
    guard: Scalar = ops.TRUE
    base: Tensor | None = None

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        positions = (x.value for i in self.index if isinstance(i, Expr) for x in i.lookups)
        return self.value, self.guard, *positions

    def guarded(self, condition: Scalar) -> Store:
        return dataclasses.replace(self, guard=self.guard & condition)

    def rewritten(self, rewrite: Rewriter) -> Store:
        index = tuple(map(rewrite.index, self.index))
        return Store(self.tensor, index, rewrite(self.value), rewrite(self.guard), self.base)


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """Does its `stores` at every position of its `axes`."""

    axes: tuple[Var, ...]
    stores: tuple[Store, ...]
    origins: tuple[Origin, ...] = ()
    images: tuple[tuple[Tensor, int], ...] = dataclasses.field(default=(), kw_only=True)  # With their texels' bytes.
    exact: bool = False  # Stays float32 in an fp16 program.
    reports: bool = False  # It reads the status beside kernels that report overflows there, so it binds it as they do.
    when: Index = 1  # It runs for the sizes that make this one. For those that make it zero, others do its work.
    offsets: tuple[tuple[Symbol, Index], ...] = ()  # Sizes of its own, by which it differs from others of its kernel.

    OPERANDS: ClassVar[tuple[str, ...]] = ()  # The fields that a template multiplies.
    EXPRESSIONS: ClassVar[tuple[str, ...]] = ()  # The other fields that are scalars.

    @property
    def position(self) -> Index:
        """Its axes as one number, with the last running fastest."""
        return flatten(self.axes, [axis.extent for axis in self.axes])

    @property
    def size(self) -> Index:
        """How many positions it has."""
        return product(axis.extent for axis in self.axes)

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return tuple(getattr(self, field) for field in self.OPERANDS)

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        own = (getattr(self, field) for field in self.OPERANDS + self.EXPRESSIONS)
        return *own, *(x for store in self.stores for x in store.expressions)

    @cached_property
    def steps(self) -> list[Scalar]:
        """Each distinct subexpression, operands before their users."""
        return list(walk(*self.expressions))

    @cached_property
    def loads(self) -> list[Load]:
        return [step for step in self.steps if isinstance(step, Load)]

    @property
    def has_loops(self) -> bool:
        return any(isinstance(step, Reduce | Fold) for step in self.steps)

    @cached_property
    def counts(self) -> list[Counted]:
        """The sizes that it mentions and the host does not know."""
        own = [*self.axes, *(x for x in vars(self).values() if isinstance(x, Expr))]
        return counts_in(self.steps, own + [i for x in self.stores for i in x.index + x.tensor.shape])

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        bases = (store.base for store in self.stores if store.base)
        return tuple(dict.fromkeys((*(load.tensor for load in self.loads), *bases, *(x.tensor for x in self.counts))))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(store.tensor for store in self.stores))

    @property
    def overwrites(self) -> tuple[Tensor, ...]:
        """What is no longer as it was once it has run in place."""
        return tuple(dict.fromkeys(store.base for store in self.stores if store.base))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def rewritten(self, rewrite: Rewriter) -> Self:
        fields = {field: rewrite(getattr(self, field)) for field in self.OPERANDS + self.EXPRESSIONS}
        return self.replace(stores=tuple(store.rewritten(rewrite) for store in self.stores), **fields)


@dataclass(frozen=True, eq=False, kw_only=True)
class Loops(Node):
    """Pointwise work, reductions and scatters. The last axis runs fastest."""

    pinned: bool = False  # Its result must be in memory: fusion may not recompute it in its readers.

    @property
    def is_definition(self) -> bool:
        """Whether it writes all of one tensor, each element from its own position."""
        store = self.stores[0]
        plain = len(self.stores) == 1 and store.base is None and store.guard is ops.TRUE
        return plain and store.index == self.axes and store.tensor.shape == tuple(x.extent for x in self.axes)

    def at(self, index: Sequence[Index]) -> Scalar:
        """One element of what a definition writes."""
        return substitute(self.stores[0].value, dict(zip(self.axes, index, strict=True)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Node):
    """RESULT is the softmax of `logit` along one axis. It lasts only until attention has been recognised."""

    along: Var
    logit: Scalar
    safe: bool = False  # A row that is all -inf gives zeros, not NaN.

    EXPRESSIONS = ("logit",)


@dataclass(frozen=True)
class Window:
    """The shapes of a convolution's rows, (images, *places), and depth, (*taps, channels). See `ir/windows.py`."""

    rows: Shape
    depth: Shape
    strides: Shape
    dilations: Shape


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Node):
    """With axes (batch, m, n), RESULT is the sum over `k` of a(batch, m, k) * b(batch, k, n).

    The operands are float32 expressions, so this is also every convolution and transform. They are rounded to
    `precision` as they are loaded, and the sum is float32. Or else they and the precision are int8, and the sum is
    exact until it is given as a float. Such terms may also have a `scale`, of n and k, that changes only where k is a
    multiple of 16.

    A `paired` product stores only at even columns, where NEXT_RESULT is known too. So its rows and columns cannot
    change places, and its columns can be neither cut nor moved by an odd number.
    """

    k: Var
    a: Scalar
    b: Scalar
    precision: DType = DType.F32
    scale: Scalar = UNSCALED
    paired: bool = False
    window: Window | None = None

    OPERANDS = ("a", "b")
    EXPRESSIONS = ("scale",)


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Node):
    """With axes (batch, i, e), RESULT is the sum over `j` of softmax_j(score) * value(batch, j, e).

    `score` is an expression of batch, i, j and SCORE, the sum over `d` of query(batch, i, d) * key(batch, j, d):
    scaling, masks and biases are all in it. Heads are part of the batch.
    """

    j: Var
    d: Var
    query: Scalar
    key: Scalar
    value: Scalar
    score: Scalar
    safe: bool = False  # A row that is all -inf gives zeros, not NaN.
    precision: DType = DType.F32
    visible: Scalar = ALL_KEYS  # Of batch and i: the keys from this one on have no weight, and may be skipped.
    hidden: Scalar = NO_KEYS  # And so may those before this one.
    clear: Scalar = NO_KEYS  # From `hidden` up to this key, the mask changes nothing,
    plain: Scalar = SCORE  # and the score is just this, of SCORE alone.

    OPERANDS = ("query", "key", "value")
    EXPRESSIONS = ("score", "visible", "hidden", "clear", "plain")


@dataclass(frozen=True, eq=False, kw_only=True)
class Check(Node):
    """Fails the call with an InputError if `failed` holds anywhere. `message` may contain {value} and {bound}."""

    failed: Scalar
    value: Scalar
    message: str
    bound: Index = 0
    stores: tuple[Store, ...] = ()

    EXPRESSIONS = ("failed", "value")

    @property
    def overwrites(self) -> tuple[Tensor, ...]:
        return (STATUS,)


@dataclass(frozen=True, eq=False, kw_only=True)
class HostNode(Node):
    """It is no kernel, so it ends a segment. `control` has those that are not calls."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] = ()
    axes: tuple[Var, ...] = ()
    stores: tuple[Store, ...] = ()

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(self.inputs))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return self.outputs


@dataclass(frozen=True, eq=False, kw_only=True)
class HostCall(HostNode):
    """An operator left to PyTorch. The leaves of `arguments` are `inputs`."""

    reason: str
    arguments: Tree
    function: Callable[..., Any] | None = None  # What to call, where the operator's name does not say.


@dataclass(frozen=True)
class Graph:
    """Nodes in an order that can run. What reaches no output, state or check is dead."""

    nodes: tuple[Node, ...]
    updates: tuple[tuple[Tensor, Tensor], ...] = ()  # Each state that the method changes, and its new value.
    notes: tuple[str, ...] = ()
    stage: Stage = Stage.FUNCTIONAL

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        return dataclasses.replace(self, nodes=tuple(nodes))

    @cached_property
    def order(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def writer(self) -> dict[Tensor, Node]:
        """The last, where there are several."""
        return {tensor: node for node in self.nodes for tensor in node.writes}

    @cached_property
    def readers(self) -> dict[Tensor, list[Node]]:
        found: dict[Tensor, list[Node]] = {}
        for node in self.nodes:
            for tensor in node.reads:
                found.setdefault(tensor, []).append(node)
        return found


@dataclass(frozen=True)
class Signature:
    """How a method meets its caller. The leaves of `arguments` are `inputs`, and those of `results` are `outputs`."""

    name: str
    arguments: Tree
    inputs: tuple[Tensor, ...]
    results: Tree
    outputs: tuple[Tensor, ...]
    write_backs: tuple[tuple[Tensor, Tensor], ...] = ()  # Each mutated input, and its final value.
    conditions: tuple[Condition, ...] = ()


@dataclass(frozen=True)
class Condition:
    """Something that the sizes must satisfy: `margin` is at least zero."""

    margin: Index
    message: str


def define(tensor: Tensor, axes: tuple[Var, ...], value: Scalar, origins: tuple[Origin, ...] = ()) -> Loops:
    return Loops(axes=axes, stores=(Store(tensor, axes, value),), origins=origins)


def replace_tensors(node: Node, others: Mapping[Tensor, Tensor]) -> Node:
    if not any(x in others for x in node.reads + node.writes):
        return node
    node = node.rewritten(Rewriter(on_load=lambda load: Load(others.get(load.tensor, load.tensor), load.index)))
    stores = (
        dataclasses.replace(x, tensor=others.get(x.tensor, x.tensor), base=x.base and others.get(x.base, x.base))
        for x in node.stores
    )
    return node.replace(stores=tuple(stores))


def counts_in(steps: Iterable[Scalar], others: Iterable[Index] = ()) -> list[Counted]:
    indices = set(others)
    for step in steps:
        indices.update(step.indices)
        if isinstance(step, Load):
            indices.update(step.tensor.shape)
        elif isinstance(step, Reduce | Fold):
            indices.add(step.var)
    found = {symbol for index in indices if isinstance(index, Expr) for symbol in index.symbols}
    return sorted((symbol for symbol in found if isinstance(symbol, Counted)), key=str)


def joint_origins(*nodes: Node) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))
