"""Products of plain strided tensors, which VK_NV_cooperative_matrix2 loads and stores by itself."""

from dataclasses import dataclass

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, known_multiple
from pumice.ir.graph import RESULT, MatMul, Role, Tensor
from pumice.ir.index import Index, Var, is_size
from pumice.ir.ranges import known_le, known_within
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Apply, Load, Scalar
from pumice.kernels.builder import KernelBuilder
from pumice.kernels.launch import Launch
from pumice.kernels.matmul_tiling import Footprint, Tiling
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_TYPES = {DType.F16: "half", DType.F32: "float"}


@dataclass(frozen=True)
class _Strided:
    """A matrix whose rows are contiguous and start on 16 bytes."""

    tensor: Tensor
    start: Index  # Depends on the batch alone.
    stride: Index


def _strided(value: Scalar, row: Var, column: Var) -> _Strided | None:
    while isinstance(value, Apply) and value.op == "cast" and value.dtype is DType.F32:
        (value,) = value.arguments
    if not isinstance(value, Load) or value.dtype not in _TYPES:
        return None
    (offset,) = value.index
    start = Rewriter({row: 0, column: 0}).index(offset)
    stride = Rewriter({row: 1, column: 0}).index(offset) - start
    plain = offset == start + row * stride + column and is_size(stride) and known_le(column.extent, stride)
    aligned = all(known_multiple(x, 16 // value.dtype.itemsize) for x in (start, stride))
    inside = known_within(offset, value.tensor.numel)
    return _Strided(value.tensor, start, stride) if plain and aligned and inside else None


def _matrices(node: MatMul) -> tuple[_Strided, _Strided, _Strided] | None:
    (_, m, n), (store, *others) = node.axes, node.stores
    if others or store.guard is not ops.TRUE or store.base or store.tensor.role is Role.STATE:
        return None
    a, b, c = _strided(node.a, m, node.k), _strided(node.b, n, node.k), _strided(store.tensor[store.index], m, n)
    return (a, b, c) if a and b and c and a.tensor.dtype is b.tensor.dtype is DType.F16 else None


def is_plain(node: MatMul) -> bool:
    return _matrices(node) is not None


def generate_tensor_matmul(node: MatMul, target: Target, tiling: Tiling) -> Launch:
    kernel, matrices = KernelBuilder(node, target), _matrices(node)
    assert matrices
    (batch, m, n), k = node.axes, node.k
    sizes = {m: tiling.rows, n: tiling.columns, k: tiling.depth * tiling.stages}
    down, across = ceil_div(m.extent, tiling.rows), ceil_div(n.extent, tiling.columns)
    steps = ceil_div(k.extent, sizes[k]) * tiling.stages
    kernel.constants(M=m.extent, N=n.extent, K=k.extent, STEPS=steps, TILES_DOWN=down, TILES_ACROSS=across)
    kernel.constants(TILE_M=tiling.rows, TILE_N=tiling.columns, TILE_K=tiling.depth, STAGES=tiling.stages)
    for name, matrix, axes in zip("ABC", matrices, ((m, k), (n, k), (m, n)), strict=True):
        whole = all(known_multiple(axis.extent, sizes[axis]) for axis in axes)
        view = kernel.storage.view(matrix.tensor, _TYPES[matrix.tensor.dtype], writes=name == "C")
        kernel.define(f"#define {name}_BUFFER {view}")
        kernel.define(f"#define {name}_CLAMP linalg::CoopMatClampMode.{'Undefined' if whole else 'Constant'}")
        kernel.constants(**{f"{name}_STRIDE": matrix.stride})
        kernel.function(f"{name.lower()}_start", (batch,), [ops.scalar(matrix.start, DType.I32)])
    kernel.define(f"typealias RESULT_TYPE = {_TYPES[matrices[2].tensor.dtype]};")
    kernel.function("result", (batch, m, n, RESULT), [node.stores[0].value])
    return kernel.finish(
        "matmul",
        groups=batch.extent * down * across,
        invocations=Footprint(tiling, target).invocations,
        skeleton="matmul_tensor",
        subgroups=True,
        flops=2 * batch.extent * m.extent * n.extent * k.extent,
    )
