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

#if OVERLAPS
// The operands of two of a step's PARTS, which are even in number.
static const int PARTS = TILE_K / SLICES / FRAGMENT_K;
static FragmentA loaded_a[2 * ROWS];
static FragmentB loaded_b[2 * COLUMNS];
#endif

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

    [ForceInline] FragmentA left(int buffer, int i, int unit)
    {
        int at = buffer + fragment_slot(A_PITCH, down * FRAGMENT_M, slice * (FRAGMENT_K / 8));
        at += fragment_slot(A_PITCH, i * DOWN * FRAGMENT_M, unit);
        if (A_PITCH != 0) return FragmentA.Load<CoopMatMatrixLayout.ColumnMajor>(shared, at, A_PITCH);
        return FragmentA.Load<CoopMatMatrixLayout.RowMajor>(shared, at, STRIDE);
    }

    [ForceInline] FragmentB right(int buffer, int j, int unit)
    {
        int at = buffer + b_slot(0) + fragment_slot(B_PITCH, across * FRAGMENT_N, slice * (FRAGMENT_K / 8));
        at += fragment_slot(B_PITCH, j * ACROSS * FRAGMENT_N, unit);
        if (B_PITCH != 0) return FragmentB.Load<CoopMatMatrixLayout.RowMajor>(shared, at, B_PITCH);
        return FragmentB.Load<CoopMatMatrixLayout.ColumnMajor>(shared, at, STRIDE);
    }

    [ForceInline] void multiply(int buffer, int batch, int first_column, int step)
    {
        [DEPTH_LOOP] for (int unit = 0; unit < VECTORS; unit += SLICES * FRAGMENT_K / 8) {
            FragmentB b[COLUMNS];
            [ForceUnroll] for (int j = 0; j < COLUMNS; j++) b[j] = right(buffer, j, unit);
            [ForceUnroll] for (int i = 0; i < ROWS; i++) {
                let a = left(buffer, i, unit);
                [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
                    sums[i * COLUMNS + j] = coopMatMulAdd<Number, false>(a, b[j], sums[i * COLUMNS + j]);
            }
        }
    }

#if OVERLAPS
    [ForceInline] void load(int part)
    {
        int unit = part * SLICES * FRAGMENT_K / 8;
        [ForceUnroll] for (int j = 0; j < COLUMNS; j++) loaded_b[part % 2 * COLUMNS + j] = right(0, j, unit);
        [ForceUnroll] for (int i = 0; i < ROWS; i++) loaded_a[part % 2 * ROWS + i] = left(0, i, unit);
    }

    [ForceInline] void multiply_part(int part)
    {
        [ForceUnroll] for (int i = 0; i < ROWS; i++)
            [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
                sums[i * COLUMNS + j] = coopMatMulAdd<Number, false>(
                    loaded_a[part % 2 * ROWS + i], loaded_b[part % 2 * COLUMNS + j], sums[i * COLUMNS + j]);
    }

    // Given the first part's fragments, it leaves the last part's.
    [ForceInline] void all_but_last()
    {
        [ForceUnroll] for (int part = 1; part < PARTS; part++) {
            load(part);
            multiply_part(part - 1);
        }
    }
#endif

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
