"""The functions through which a product's skeleton reads what its epilogue needs, and stores its results."""

from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.graph import NEXT_RESULT, RESULT, MatMul
from pumice.ir.index import Var
from pumice.ir.scalar import Placeholder, loads
from pumice.kernels.codegen.builder import KernelBuilder, stores_at_each
from pumice.plan.dtypes import DType


def define_results(kernel: KernelBuilder, node: MatMul, width: int, more: Sequence[Placeholder]) -> None:
    """For runs of `width` neighbouring columns. `store_results` takes their sums, and then `more`.

    `is_wanted(batch)` is false for a matrix of which nothing is stored.
    """
    batch, m, n = node.axes
    run, results = Var(ceil_div(n.extent, width), "run"), [Placeholder("result", DType.F32) for _ in range(width)]
    stores = [
        store.guarded(ops.less(run * width + i, n.extent))
        for i in range(width)
        for store in stores_at_each(
            node.stores, [{n: run * width + i, RESULT: results[i], NEXT_RESULT: results[i | 1]}]
        )
    ]
    guards = {store.guard for store in node.stores}
    whole = guards.pop() if len(guards) == 1 else ops.TRUE
    kernel.function("is_wanted", (batch,), [whole if whole.free == {batch} else ops.TRUE])
    read = loads(*(x for store in stores for x in store.expressions))
    columns = kernel.fetch_function("columns", (batch, run), [x for x in read if m not in x.free])
    elements = kernel.fetch_function("elements", (batch, m, run), [x for x in read if m in x.free])
    kernel.store_function("store_results", (batch, m, run, *results, *more), stores, columns, elements)
