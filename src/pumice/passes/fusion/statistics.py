"""Takes the moments of a norm's parts in the pointwise kernel that makes its input, which is then read once less."""

from pumice.ir import ops
from pumice.ir.digits import invert
from pumice.ir.graph import Graph, Loops, Node, joint_origins
from pumice.ir.index import Var
from pumice.ir.length import LONGEST_IN_TEMPLATE, length
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Apply, Load, Reduce, Scalar
from pumice.passes.fusion.legality import Fuser
from pumice.plan.target import Target

_LONGEST_PART = 256  # Its threads keep it in registers between their passes.


def merge_statistics(graph: Graph, target: Target) -> Graph:
    fuser = Fuser(graph, target)
    for node in graph.nodes:
        producer = graph.writer.get(node.reads[0]) if _is_plain(node) and len(node.reads) == 1 else None
        if isinstance(producer, Loops) and producer in fuser and (joined := _joined(producer, node)):
            fuser.fuse(joined, producer, [node])
    return fuser.graph


def _is_plain(node: Node) -> bool:
    return isinstance(node, Loops) and node.when == 1 and not node.overwrites


def _joined(producer: Loops, reader: Node) -> Loops | None:
    """The reader's rows with one more axis, along which they store what the producer did."""
    loops = [x.var for x in reader.steps if isinstance(x, Reduce)]
    if (
        not loops
        or not _is_plain(producer)
        or producer.has_loops
        or length(*producer.expressions) > LONGEST_IN_TEMPLATE
    ):
        return None
    extent = loops[0].extent
    if not isinstance(extent, int) or extent > _LONGEST_PART or any(var.extent != extent for var in loops):
        return None
    within = Var(extent)
    store = next(x for x in producer.stores if x.tensor is reader.reads[0])
    load, *others = {substitute(x, dict.fromkeys(loops, within)) for x in reader.loads}
    assert isinstance(load, Load)
    # A half is rounded only in memory, and statistics must be of what the norm will read.
    if others or (isinstance(store.value, Apply) and store.value.op == "narrow"):
        return None
    axes = (*reader.axes, within)
    if not reader.size * extent == producer.size == load.tensor.numel or invert(load.index[0], axes, 0) is None:
        return None

    def at(access: Load) -> Rewriter | None:
        found = invert(store.index[0], producer.axes, access.index[0])
        return None if found is None else Rewriter(found)

    def value(access: Load) -> Scalar:
        rewrite = at(access)
        assert rewrite
        return rewrite(store.value)

    if (own := at(load)) is None:
        return None
    statistics = (x.guarded(ops.less(within, 1)) for x in reader.rewritten(Rewriter(on_load=value)).stores)
    stores = (*producer.rewritten(own).stores, *statistics)
    return Loops(axes=axes, stores=stores, origins=joint_origins(producer, reader))
