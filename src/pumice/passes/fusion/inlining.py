"""The first half of fusion: computing a tensor inside the kernels that read it, so that it is never stored.

Tensors are decided from the last to the first. By a tensor's turn its readers have found their kernels, so it is
known exactly at which positions it would be computed, and how much work would be done twice.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pumice.ir.graph import Attention, Check, Graph, Loops, Node, Role, Tensor
from pumice.ir.index import Var, free
from pumice.ir.index_ranges import at_typical_sizes, hint
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Apply, Fold, Load, Reduce, Scalar, loads, walk
from pumice.passes.fusion.biases import Bias, possible_biases
from pumice.passes.fusion.legality import Fuser, Outline
from pumice.passes.graph.prune import prune
from pumice.plan.model import Origin
from pumice.plan.target import Target

_LONG_REDUCTION = 16  # From here on threads share a reduction, so it cannot be done just anywhere.
_LONGEST_ROW = 16384  # Elements that one workgroup writes, when there are too few rows to fill the device.
_MOST_USES = 6
_MOST_REPEATS = 3  # Of a tensor that outgrows the cache, as a graph's messages do.
_FEW_TIMES = 16
_TRIVIAL = 4  # Steps: a scale, a conversion or a mask.


@dataclass(eq=False)
class _Kernel:
    node: Node
    outline: Outline
    rows: frozenset[Var] = frozenset()  # The axes that its reductions depend on.
    row_work: int = 0  # The length of those reductions, added up.
    expansions: dict[Scalar, Scalar] = field(default_factory=dict)
    origins: list[Origin] = field(default_factory=list)


@dataclass(frozen=True)
class _Use:
    kernel: _Kernel
    load: Load
    operand: bool  # Inside what a template multiplies, which it loads many times over and wants plain.

    @property
    def loops(self) -> frozenset[object]:
        """The reductions and folds that it is inside."""
        return self.load.free.difference(self.kernel.node.axes)

    @property
    def in_lone_query(self) -> bool:
        """Inside the query of an attention that has just one for each head, and so loads it only once."""
        node = self.kernel.node
        lone = isinstance(node, Attention) and node.axes[1].extent == 1 and node.j not in self.load.free
        return lone and self.operand

    @property
    def scores(self) -> int:
        """How many an attention has, if this is inside them."""
        node = self.kernel.node
        inside = isinstance(node, Attention) and node.j in self.loops and not self.operand
        return _count({*node.axes[:2], *self.loops}) if inside else 0

    @property
    def evaluations(self) -> int:
        around = self.load.free if self.loops and isinstance(self.kernel.node, Loops) else self.kernel.node.axes
        return _count({*around, *self.kernel.rows, *self.loops})


@dataclass(frozen=True)
class _Definition:
    node: Loops
    steps: int
    work: int  # For one element, with the rounds of its loops.
    reduction: int  # The length of the loops that it has, or that it continues from.
    epilogue: bool  # It continues from a kernel of its own size, so storing it takes no dispatch.
    variable_loads: int
    continues: bool  # It is the only reader of a tensor of its size, which could be computed inside it.
    rows: frozenset[int]  # The axes of the row statistics that it is normalised by, which would come along with it.
    near_template: bool  # It reads the epilogue of a template, as a rotary embedding does, and so may join that.


def inline_producers(graph: Graph, target: Target) -> Graph:
    fuser = Fuser(graph, target)
    definitions, biases = _definitions(graph, fuser), possible_biases(graph, target)
    uses: dict[Tensor, dict[_Use, None]] = defaultdict(dict)
    kernels: dict[Node, _Kernel] = {}

    def note(kernel: _Kernel, found: Iterable[Load], operand: bool) -> None:
        for load in found:
            uses[load.tensor][_Use(kernel, load, operand)] = None

    def inlined(definition: _Definition) -> bool:
        node = definition.node
        own = list(uses[node.stores[0].tensor])
        bias = biases.get(node.stores[0].tensor)
        if not (_worth_inlining(definition, own, target) or (bias and _is_better_unstored(bias, definition, own))):
            return False
        bodies = {use: node.at(use.load.index) for use in own}
        outlines = {use.kernel: use.kernel.outline for use in own}
        for use, body in bodies.items():
            outlines[use.kernel] = outlines[use.kernel].computing(use.load, body, in_operand=use.operand)
        if not all(fuser.allows(outline, kernel.node, copied=[node]) for kernel, outline in outlines.items()):
            return False
        for use, body in bodies.items():
            kernel = use.kernel
            kernel.outline, kernel.expansions[use.load] = outlines[kernel], body
            kernel.origins += node.origins
            _add_rows(kernel, walk(body))
            note(kernel, loads(body), use.operand)
        return True

    for node in reversed(graph.nodes):
        definition = definitions.get(node.stores[0].tensor) if node.stores else None
        if not (definition and inlined(definition)):
            kernel = kernels[node] = _Kernel(node, Outline.of(node))
            _add_rows(kernel, node.steps)
            note(kernel, loads(*node.operands), operand=True)
            note(kernel, loads(*node.expressions[len(node.operands) :]), operand=False)
    return prune(graph.with_nodes(_finished(kernels[node]) if node in kernels else node for node in graph.nodes))


def _add_rows(kernel: _Kernel, steps: Iterable[Scalar]) -> None:
    for step in steps:
        if isinstance(step, Reduce) and step.free.issubset(kernel.node.axes):
            kernel.rows |= {axis for axis in kernel.node.axes if axis in step.free}
            kernel.row_work += _length(step)


def _finished(kernel: _Kernel) -> Node:
    if not kernel.expansions:
        return kernel.node
    origins = tuple(dict.fromkeys((*reversed(kernel.origins), *kernel.node.origins)))
    return kernel.node.rewritten(Rewriter(expansions=kernel.expansions)).replace(origins=origins)


def _definitions(graph: Graph, fuser: Fuser) -> dict[Tensor, _Definition]:
    """The tensors that need not be stored, if they are computed where they are read."""
    needed = {base for node in graph.nodes for base in node.overwrites}
    found: dict[Tensor, _Definition] = {}
    for node in graph.nodes:
        if not isinstance(node, Loops) or not fuser.may_copy(node):
            continue
        tensor = node.stores[0].tensor
        if tensor.role is not Role.TEMPORARY or tensor in needed:
            continue
        rounds = [_length(step) for step in node.steps if isinstance(step, Reduce | Fold)]
        reduction = sum(rounds)
        epilogue = continues = False
        made = [x for x in node.reads if x in graph.writer]
        last = max(made, key=lambda x: graph.order[graph.writer[x]], default=None)
        if last and last.numel == tensor.numel and not reduction:
            before = found.get(last)
            continues = before is not None and len(graph.readers[last]) == 1
            epilogue = before.epilogue or before.reduction > 0 if before else _takes_epilogues(graph.writer[last])
            reduction = before.reduction if before else 0
        arithmetic = sum(isinstance(step, Apply | Load) for step in node.steps)
        variable_loads = sum(load.tensor.role is not Role.CONSTANT for load in node.loads)
        work, rows = arithmetic * max(rounds, default=1), frozenset(_statistic_axes(node, found))
        near = any(found[x].epilogue and not found[x].reduction for x in made if x in found)
        found[tensor] = _Definition(node, arithmetic, work, reduction, epilogue, variable_loads, continues, rows, near)
    return found


def _takes_epilogues(node: Node) -> bool:
    pinned = isinstance(node, Loops) and node.pinned
    return bool(node.operands) or (pinned and all(x.index == node.axes and not x.base for x in node.stores))


def _statistic_axes(node: Loops, definitions: dict[Tensor, _Definition]) -> Iterator[int]:
    size = node.stores[0].tensor.numel
    for load in node.loads:
        if before := definitions.get(load.tensor):
            statistic = before.reduction >= _LONG_REDUCTION and load.tensor.numel != size
            indices = load.index if statistic else [load.index[dim] for dim in before.rows if before.reduction == 0]
            yield from (dim for dim, axis in enumerate(node.axes) if any(axis in free(i) for i in indices))


def _worth_inlining(definition: _Definition, uses: list[_Use], target: Target) -> bool:
    node = definition.node
    tensor = node.stores[0].tensor
    kernels = {use.kernel for use in uses}
    looping = definition.work > definition.steps
    if not uses or isinstance(node.stores[0].value, Load):
        return True
    if not definition.variable_loads and not looping and node.reads:  # A packed weight, which is meant to stay packed.
        return True
    size, spare = at_typical_sizes(tensor.numel), target.core.dispatch_work * target.cores
    if all(use.in_lone_query for use in uses) and not (looping or definition.near_template) and len(uses) <= _MOST_USES:
        return True  # A step's rotary embedding, which would otherwise need a dispatch, or its products thrice over.
    if any(use.operand for use in uses):
        plain = definition.variable_loads <= 1 and definition.steps <= 3 * _TRIVIAL
        return plain and not (looping or definition.epilogue or definition.continues) and len(uses) == 1
    if all(isinstance(kernel.node, Check) for kernel in kernels) and not looping:
        return not definition.epilogue
    if len(kernels) > 1:
        cheap = definition.steps <= _TRIVIAL and definition.variable_loads <= 1 and len(kernels) <= 2
        return cheap and not looping and not definition.epilogue and not any(use.kernel.node.operands for use in uses)
    if any(
        use.kernel.node.operands or use.loops & free(use.load.index[dim]) for use in uses for dim in definition.rows
    ):
        return False  # Its statistics could not follow it there, and would each take a dispatch.
    if definition.reduction and _fits_as_row(definition, uses, target):
        return True
    if definition.reduction >= _LONG_REDUCTION:
        return False
    repeated = sum(use.evaluations for use in uses) - size
    if repeated <= 0:
        return True
    if definition.epilogue:
        return False
    if repeated <= size and definition.work <= 3 * _TRIVIAL:  # As for one half of a concatenation.
        return True
    # A row kernel keeps in registers what its passes over the row have in common, unless that takes a loop.
    passes = len(uses) <= _MOST_USES and all(use.evaluations <= size for use in uses) and uses[0].kernel.row_work > 0
    return (passes and not looping) or _at_example(repeated * definition.work, uses[0].kernel.node) <= spare


def _is_better_unstored(bias: Bias, definition: _Definition, uses: list[_Use]) -> bool:
    if any(use.operand for use in uses):
        return False
    elements = at_typical_sizes(definition.node.size)
    if all(isinstance(use.kernel.node, Loops) for use in uses):
        repeats_little = sum(use.evaluations for use in uses) <= _MOST_REPEATS * elements
        return bias.broadcast and bias.large and repeats_little and not definition.epilogue
    return bias.belongs_in([use.scores for use in uses], elements, has_dispatch=not definition.epilogue)


def _fits_as_row(definition: _Definition, uses: list[_Use], target: Target) -> bool:
    """Whether a reduction's result can be worked out by the team of threads that goes on to use it."""
    kernel, size = uses[0].kernel, at_typical_sizes(definition.node.stores[0].tensor.numel)
    if not isinstance(kernel.node, Loops) or len(uses) > _MOST_USES or any(use.loops for use in uses):
        return False
    axes = kernel.rows.union(*(use.load.free for use in uses))
    rows, inner = _count(axes), _count(set(kernel.node.axes) - axes)
    if inner > max(2 * definition.reduction, 64) or (inner > _LONGEST_ROW and rows < 2 * target.cores):
        return False
    repeated = (rows * len(uses) - size) * definition.reduction + (rows - _count(kernel.rows)) * kernel.row_work
    return _at_example(repeated, kernel.node) <= target.core.dispatch_work * target.cores // 4


def _at_example(work: int, node: Node) -> int:
    """Work is counted for ample sizes. If it is only a few times the kernel's own, the example's can be trusted."""
    size = max(at_typical_sizes(node.size), 1)
    return work * hint(node.size) // size if work <= _FEW_TIMES * size else work


def _length(loop: Reduce | Fold) -> int:
    return at_typical_sizes(loop.var.extent)


def _count(variables: Iterable[object]) -> int:
    count = 1
    for var in variables:
        count *= at_typical_sizes(var.rounds) if isinstance(var, Var) else 1
    return count
