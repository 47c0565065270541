"""The IR as text, for debugging."""

from collections import Counter
from collections.abc import Iterator

from pumice.ir import ops
from pumice.ir.chained import ChainedProduct
from pumice.ir.control import Nest, segments_in
from pumice.ir.graph import Attention, Graph, MatMul, Node
from pumice.ir.index import Var
from pumice.ir.scalar import Apply, Const, Fold, IndexValue, Load, Placeholder, Reduce, Scalar, walk

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "lt": "<", "le": "<=", "eq": "=="}


def show(value: Scalar) -> str:
    names: dict[Scalar, str] = {}
    shared = list(_name_shared((value,), names))
    return f"{names[value]} where {'; '.join(shared)}" if shared else names[value]


def show_graph(graph: Graph) -> str:
    lines = [line for node in graph.nodes for line in _show_node(node)]
    return "\n".join([f"# {graph.stage}", *lines, *(f"state {old} := {new}" for old, new in graph.updates), ""])


def _show_node(node: Node) -> Iterator[str]:
    inner: tuple[Var, ...] = (node.k,) if isinstance(node, MatMul) else ()
    if isinstance(node, Attention | ChainedProduct):
        inner = (node.j, node.d) if isinstance(node, Attention) else (node.j, node.d, node.c)
    sources = " ".join(dict.fromkeys(origin.op for origin in node.origins))
    yield f"{type(node).__name__} {', '.join(map(_declared, node.axes + inner))}  # {sources}"
    names: dict[Scalar, str] = {}
    yield from (f"    {line}" for line in _name_shared(node.expressions, names))
    for field in node.OPERANDS + node.EXPRESSIONS:
        yield f"    {field} = {names[getattr(node, field)]}"
    for store in node.stores:
        guard = "" if store.guard is ops.TRUE else f" if {names[store.guard]}"
        base = f" in place of {store.base}" if store.base else ""
        tensor = store.tensor
        yield f"    {tensor}{list(store.index)}: {tensor.dtype}{list(tensor.shape)} = {names[store.value]}{guard}{base}"
    if not node.expressions:
        yield f"    {list(node.writes)} from {list(node.reads)}"
    if isinstance(node, Nest):
        yield f"    turns = {node.turns}"
        yield from (f"    {line}" for body in segments_in([node]) for line in show_graph(body).splitlines())


def _declared(var: Var) -> str:
    return f"{var} < {var.extent}"


def _name_shared(roots: tuple[Scalar, ...], names: dict[Scalar, str]) -> Iterator[str]:
    """Fills in every subexpression's text, and gives a definition for each that is used twice."""
    nodes = list(walk(*roots))
    uses = Counter(operand for node in nodes for operand in node.operands)
    for number, node in enumerate(nodes):
        names[node] = _text(node, [names[operand] for operand in node.operands])
        if uses[node] > 1 and node.operands:
            yield f"%{number} = {names[node]}"
            names[node] = f"%{number}"


def _text(node: Scalar, operands: list[str]) -> str:
    match node:
        case Const():
            return node.text
        case Placeholder():
            return node.name
        case IndexValue():
            return f"({node.index})"
        case Load():
            return f"{node.tensor}{list(node.index)}"
        case Apply() if node.op in _INFIX:
            return f"({operands[0]} {_INFIX[node.op]} {operands[1]})"
        case Apply():
            return f"{node.dtype if node.op == 'cast' else node.op}({', '.join(operands)})"
        case Reduce():
            return f"{node.kind}{{{_declared(node.var)}: {operands[0]}}}"
    assert isinstance(node, Fold)
    return f"fold{{{node.var} < {node.count}: {', '.join(operands)}}}.{node.result}"
