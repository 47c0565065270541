// The product of recurrent_step.slang on the matrix units. The tile's sequences are its rows, and each unit has SLOTS
// columns for its gates. The depth goes through shared memory in slabs, of which SPLITS subgroups each take a share.

using namespace linalg;

#ifdef BFLOAT16
typealias Element = BFloat16;
#else
typealias Element = half;
#endif
typealias FragmentA = CoopMat<Element, MemoryScope.Subgroup, FRAGMENT_M, FRAGMENT_K, CoopMatMatrixUse.MatrixA>;
typealias FragmentB = CoopMat<Element, MemoryScope.Subgroup, FRAGMENT_K, FRAGMENT_N, CoopMatMatrixUse.MatrixB>;
typealias Sum = CoopMat<float, MemoryScope.Subgroup, FRAGMENT_M, FRAGMENT_N, CoopMatMatrixUse.MatrixAccumulator>;

static const int COLUMNS = LANES * SLOTS, DOWN = ROWS / FRAGMENT_M, ACROSS = COLUMNS / FRAGMENT_N;
static const int STRIDE = SLAB + 1, PITCH = COLUMNS / 4 + 1; // Odd, so that a fragment's rows lie in different banks.
static const int LINES = INVOCATIONS / SLAB;                 // Rows or columns that the threads load together.
static const int LOADS = (ROWS + COLUMNS) / LINES;

// It holds a slab, and in the end the sums, which for at most eight splits are smaller.
groupshared uint4 shared[(ROWS + COLUMNS) * STRIDE];
static Sum sums[DOWN * ACROSS];

uint subgroup_index()
{
    return spirv_asm { OpCapability GroupNonUniform; result:$$uint = OpLoad builtin(SubgroupId:uint) };
}

// A slab has the rows first, and then the columns.
[ForceInline] uint4 fetch(Tile tile, int parity, int load, int line, int chunk)
{
    int column = load * LINES - ROWS + line, within = min(chunk, CHUNKS - 1);
    uint4 halves;
    if (load * LINES < ROWS) halves = last_hidden(tile.sequence(load * LINES + line), parity, within);
    else halves = weights(tile.direction, tile.unit(column / SLOTS), column % SLOTS, within);
    return CHUNKS % (SLAB * AHEAD) == 0 || chunk < CHUNKS ? halves : uint4(0);
}

[ForceInline] void multiply_slab(int split)
{
    [DEPTH_LOOP] for (int first = 0; first < SLAB; first += SPLITS * FRAGMENT_K / 8)
    {
        int chunk = first + split * (FRAGMENT_K / 8);
        [ForceUnroll] for (int i = 0; i < DOWN; i++)
        {
            FragmentA a = FragmentA.Load<CoopMatMatrixLayout.RowMajor>(shared, i * FRAGMENT_M * STRIDE + chunk, STRIDE);
            [ForceUnroll] for (int j = 0; j < ACROSS; j++)
            {
                int at = (ROWS + j * FRAGMENT_N) * STRIDE + chunk;
                FragmentB b = FragmentB.Load<CoopMatMatrixLayout.ColumnMajor>(shared, at, STRIDE);
                sums[i * ACROSS + j] = coopMatMulAdd<float, false>(a, b, sums[i * ACROSS + j]);
            }
        }
    }
}

[ForceInline] void multiply(Tile tile, int thread, int parity)
{
    int split = int(subgroup_index()), line = thread / SLAB, chunk = thread % SLAB;
    [ForceUnroll] for (int i = 0; i < DOWN * ACROSS; i++) sums[i] = Sum(0.0);
    for (int first = 0; first < CHUNKS; first += SLAB * AHEAD)
    {
        // All of these loads start before the first is waited for.
        uint4 fetched[AHEAD][LOADS];
        [ForceUnroll] for (int load = LOADS - 1; load >= 0; load--)
            [ForceUnroll] for (int ahead = 0; ahead < AHEAD; ahead++)
                fetched[ahead][load] = fetch(tile, parity, load, line, first + ahead * SLAB + chunk);

        [ForceUnroll] for (int ahead = 0; ahead < AHEAD; ahead++)
        {
            [ForceUnroll] for (int load = 0; load < LOADS; load++)
                shared[(load * LINES + line) * STRIDE + chunk] = fetched[ahead][load];
            GroupMemoryBarrierWithGroupSync();
            if (split < SPLITS) multiply_slab(split);
            GroupMemoryBarrierWithGroupSync();
        }
    }
    if (split < SPLITS)
        [ForceUnroll] for (int i = 0; i < DOWN * ACROSS; i++)
        {
            int at = (split * ROWS + i / ACROSS * FRAGMENT_M) * PITCH + i % ACROSS * (FRAGMENT_N / 4);
            sums[i].Store<CoopMatMatrixLayout.RowMajor>(shared, at, PITCH);
        }
}

float4 share_of(int split, int row, int lane)
{
    float4 four = asfloat(shared[(split * ROWS + row) * PITCH + lane * SLOTS / 4]);
    return SLOTS == 4 ? four : float4(four[lane % 4], 0, 0, 0);
}
