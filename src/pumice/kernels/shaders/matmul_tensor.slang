// A product of two plain strided tensors with VK_NV_cooperative_matrix2. The whole workgroup owns one matrix, and the
// driver chooses how to move the operands and how to divide the work.

using namespace linalg;

typealias TileA = CoopMat<half, MemoryScope.Workgroup, TILE_M, TILE_K, CoopMatMatrixUse.MatrixA>;
typealias TileB = CoopMat<half, MemoryScope.Workgroup, TILE_K, TILE_N, CoopMatMatrixUse.MatrixB>;
typealias Sum = CoopMat<float, MemoryScope.Workgroup, TILE_M, TILE_N, CoopMatMatrixUse.MatrixAccumulator>;
typealias Narrowed = CoopMat<RESULT_TYPE, MemoryScope.Workgroup, TILE_M, TILE_N, CoopMatMatrixUse.MatrixAccumulator>;

static int batch, top, left;

float finish(uint row, uint column, float sum)
{
    return result(batch, min(top + int(row), M - 1), min(left + int(column), N - 1), sum);
}

[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]
void main(uint3 id: SV_GroupID)
{
    uint group = group_index(id);
    if (group >= GROUPS) return;
    batch = int(group / TILES_ACROSS / TILES_DOWN);
    top = int(group / TILES_ACROSS % TILES_DOWN) * TILE_M;
    left = int(group % TILES_ACROSS) * TILE_N;

    // Past its edges, a clamped tensor reads as zero and takes no stores.
    TensorLayout<2, A_CLAMP> a;
    TensorLayout<2, B_CLAMP> b;
    TensorLayout<2, C_CLAMP> c;
    a = a.Dimension(M, K).Stride(A_STRIDE, 1);
    b = b.Dimension(N, K).Stride(B_STRIDE, 1);
    c = c.Dimension(M, N).Stride(C_STRIDE, 1);
    TensorView<2, false, 1, 0> transposed;

    Sum sum = Sum(0.0f);
    [loop] for (int first = 0; first < STEPS; first += STAGES) {
        [ForceUnroll] for (int s = 0; s < STAGES; s++) {
            int k = (first + s) * TILE_K;
            let x = TileA.Load(A_BUFFER, a_start(batch), a.Slice(top, TILE_M, k, TILE_K));
            let y = TileB.Load(B_BUFFER, b_start(batch), b.Slice(left, TILE_N, k, TILE_K), transposed);
            sum = coopMatMulAdd<float, false>(x, y, sum);
        }
    }
    Narrowed(sum.MapElement(finish)).Store(C_BUFFER, c_start(batch), c.Slice(top, TILE_M, left, TILE_N));
}
