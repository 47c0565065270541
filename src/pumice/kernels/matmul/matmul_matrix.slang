// The worker of matmul.slang for matrix units: a subgroup with ROWS x COLUMNS fragments of results.

using namespace linalg;

#if BYTES
typealias Element = int8_t;
#elif defined(BFLOAT16)
typealias Element = BFloat16;
#else
typealias Element = half;
#endif
static const int ELEMENTS = FRAGMENT_K * (1 + BYTES);

typealias FragmentA = CoopMat<Element, MemoryScope.Subgroup, FRAGMENT_M, ELEMENTS, CoopMatMatrixUse.MatrixA>;
typealias FragmentB = CoopMat<Element, MemoryScope.Subgroup, ELEMENTS, FRAGMENT_N, CoopMatMatrixUse.MatrixB>;
typealias Sum = CoopMat<Number, MemoryScope.Subgroup, FRAGMENT_M, FRAGMENT_N, CoopMatMatrixUse.MatrixAccumulator>;

static const int ROWS = TILE_M / DOWN / FRAGMENT_M;
static const int COLUMNS = TILE_N / ACROSS / FRAGMENT_N;
static const int STRIDE = VECTORS + 1;  // Odd, so that the rows of a fragment lie in different banks.

int a_slot(int row) { return row * STRIDE; }
int b_slot(int column) { return max(TILE_M * STRIDE, TILE_K * A_PITCH) + a_slot(column); }

// The fragment that starts at this row of a tile, and this unit of its depth.
int fragment_slot(int pitch, int row, int unit) { return pitch != 0 ? 8 * unit * pitch + int(uint(row) / 8) : a_slot(row) + unit; }
void put(int slot, uint4 elements) { shared[slot] = elements; }

uint subgroup_index()
{
    return spirv_asm { OpCapability GroupNonUniform; result:$$uint = OpLoad builtin(SubgroupId:uint) };
}

// Mesa's compiler for Intel crashes on a matrix that shares a structure with other members.
static Sum sums[ROWS * COLUMNS];

struct Worker
{
    int down, across, slice;

    __init(uint thread)
    {
        uint subgroup = subgroup_index();
        across = int(subgroup % ACROSS);
        down = int(subgroup / ACROSS % DOWN);
        slice = int(subgroup / (ACROSS * DOWN) % SLICES);
        [ForceUnroll] for (int i = 0; i < ROWS * COLUMNS; i++) sums[i] = Sum(Number(0));
    }

    [ForceInline] void multiply(int buffer, int batch, int left, int step)
    {
        int first = slice * (FRAGMENT_K / 8);
        int a_start = buffer + fragment_slot(A_PITCH, down * FRAGMENT_M, first);
        int b_start = buffer + b_slot(0) + fragment_slot(B_PITCH, across * FRAGMENT_N, first);
        [DEPTH_LOOP] for (int unit = 0; unit < VECTORS; unit += SLICES * FRAGMENT_K / 8) {
            FragmentB b[COLUMNS];
            [ForceUnroll] for (int j = 0; j < COLUMNS; j++) {
                int at = b_start + fragment_slot(B_PITCH, j * ACROSS * FRAGMENT_N, unit);
                if (B_PITCH != 0) b[j] = FragmentB.Load<CoopMatMatrixLayout.RowMajor>(shared, at, B_PITCH);
                else b[j] = FragmentB.Load<CoopMatMatrixLayout.ColumnMajor>(shared, at, STRIDE);
            }
            [ForceUnroll] for (int i = 0; i < ROWS; i++) {
                int at = a_start + fragment_slot(A_PITCH, i * DOWN * FRAGMENT_M, unit);
                FragmentA a;
                if (A_PITCH != 0) a = FragmentA.Load<CoopMatMatrixLayout.ColumnMajor>(shared, at, A_PITCH);
                else a = FragmentA.Load<CoopMatMatrixLayout.RowMajor>(shared, at, STRIDE);
                [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
                    sums[i * COLUMNS + j] = coopMatMulAdd<Number, false>(a, b[j], sums[i * COLUMNS + j]);
            }
        }
    }

    [ForceInline] void share_results(int pass)
    {
        static const int AT_ONCE = ROWS / PASSES;
        [ForceUnroll] for (int i = 0; i < ROWS; i++) {
            int row = ((slice * AT_ONCE + i % AT_ONCE) * DOWN + down) * FRAGMENT_M;
            if (i / AT_ONCE == pass) {
                [ForceUnroll] for (int j = 0; j < COLUMNS; j++) {
                    int at = row * PITCH + (j * ACROSS + across) * (FRAGMENT_N / 4);
                    sums[i * COLUMNS + j].Store<CoopMatMatrixLayout.RowMajor>(shared, at, PITCH);
                }
            }
        }
    }
};
