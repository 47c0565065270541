// A workgroup computes TILE_N channels of a patch of pixels, on the matrix units.
//
// A product reads each pixel from memory once for every tap. Here a step puts TILE_K channels of the patch and of the
// halo around it in shared memory, and the taps are offsets into that. The weights follow, a column of taps at a time.
// A fragment is FRAGMENT_M pixels along x. A subgroup has ROWS of them, one below the other, so each that it loads
// serves all the taps of a column. In a patch that is FLAT, as for sound, they lie end to end instead.
//
// The generator supplies the functions for results that matmul.slang has, and:
//   fetch_a(batch, image, y, x, step, vector)                starts the loads of 8 channels; y and x count the padding
//   fetch_b(batch, column, tap_y, tap_x, step, vector)       and of their weights
//   decode_a(fetched, ...), decode_b(fetched, ...)           wait for them, and give them as halves

using namespace linalg;

#ifdef BFLOAT16
typealias Element = BFloat16;
#else
typealias Element = half;
#endif
typealias FragmentA = CoopMat<Element, MemoryScope.Subgroup, FRAGMENT_M, FRAGMENT_K, CoopMatMatrixUse.MatrixA>;
typealias FragmentB = CoopMat<Element, MemoryScope.Subgroup, FRAGMENT_K, FRAGMENT_N, CoopMatMatrixUse.MatrixB>;
typealias Sum = CoopMat<float, MemoryScope.Subgroup, FRAGMENT_M, FRAGMENT_N, CoopMatMatrixUse.MatrixAccumulator>;

groupshared uint4 shared[SHARED_UNITS];

static const int TILE_N = ACROSS * COLUMNS * FRAGMENT_N;
static const int PATCH_Y = FLAT ? 1 : DOWN * ROWS;
static const int PATCH_X = DOWN * ROWS * FRAGMENT_M / PATCH_Y;
static const int HALO_X = PATCH_X + (TAPS_X - 1) * DILATION_X;
static const int HALO = HALO_X * (PATCH_Y + (TAPS_Y - 1) * DILATION_Y);

// Strides are odd, so that the rows of a fragment lie in different banks.
static const int VECTORS = TILE_K / 8;
static const int A_STRIDE = VECTORS + 1;
static const int B_STRIDE = TAPS_Y * VECTORS + 1;
static const int B_START = HALO * A_STRIDE;
static const int FRAGMENT_STRIDE = (FLAT ? FRAGMENT_M : HALO_X) * A_STRIDE;
static const int PITCH = TILE_N / 4 + 2;  // Of a pixel's results, which reuse the operands' memory.

struct Patch
{
    int batch, image, y, x, left;

    // Neighbouring workgroups have the same pixels, which then come from memory only once.
    __init(uint group)
    {
        left = int(group % TILES_N) * TILE_N;
        uint rest = group / TILES_N;
        batch = int(rest % BATCH);
        rest /= BATCH;
        x = int(rest % TILES_X) * PATCH_X;
        rest /= TILES_X;
        y = int(rest % TILES_Y) * PATCH_Y;
        image = int(rest / TILES_Y);
    }
};

// A thread's share of the halo. Pixels past the edge repeat the last one, and reach no result that is stored.
struct Pixels
{
    static const int ROUNDS = (HALO * VECTORS + INVOCATIONS - 1) / INVOCATIONS;
    Fetched_a fetched[ROUNDS];

    static uint pixel(uint thread, int round) { return round * (INVOCATIONS / VECTORS) + thread / VECTORS; }
    static bool exists(uint pixel, int round) { return or((round + 1) * INVOCATIONS <= HALO * VECTORS, pixel < HALO); }
    static int y(Patch patch, uint pixel) { return min(patch.y + int(pixel / HALO_X), PIXELS_Y - 1); }
    static int x(Patch patch, uint pixel) { return min(patch.x + int(pixel % HALO_X), PIXELS_X - 1); }

    [ForceInline] [mutating] void fetch(Patch patch, int step, uint thread)
    {
        [unroll] for (int i = 0; i < ROUNDS; i++) {
            uint at = pixel(thread, i);
            if (exists(at, i))
                fetched[i] = fetch_a(patch.batch, patch.image, y(patch, at), x(patch, at), step, int(thread % VECTORS));
        }
    }

    [ForceInline] void share(Patch patch, int step, uint thread)
    {
        [unroll] for (int i = 0; i < ROUNDS; i++) {
            uint at = pixel(thread, i);
            int vector = int(thread % VECTORS);
            if (exists(at, i))
                shared[at * A_STRIDE + vector] =
                    decode_a(fetched[i], patch.batch, patch.image, y(patch, at), x(patch, at), step, vector);
        }
    }
};

// A thread's share of the weights for one column of taps. Each line is those of one tap and one output channel.
struct Weights
{
    static const int LINES = TAPS_Y * TILE_N;
    static const int ROUNDS = (LINES * VECTORS + INVOCATIONS - 1) / INVOCATIONS;
    Fetched_b fetched[ROUNDS];

    static uint line(uint thread, int round) { return round * (INVOCATIONS / VECTORS) + thread / VECTORS; }
    static bool exists(uint line, int round) { return or((round + 1) * INVOCATIONS <= LINES * VECTORS, line < LINES); }
    static int column(Patch patch, uint line) { return min(patch.left + int(line / TAPS_Y), N - 1); }

    [ForceInline] [mutating] void fetch(Patch patch, int tap, int step, uint thread)
    {
        [unroll] for (int i = 0; i < ROUNDS; i++) {
            uint at = line(thread, i);
            if (exists(at, i))
                fetched[i] = fetch_b(patch.batch, column(patch, at), int(at % TAPS_Y), tap, step, int(thread % VECTORS));
        }
    }

    [ForceInline] void share(Patch patch, int tap, int step, uint thread)
    {
        [unroll] for (int i = 0; i < ROUNDS; i++) {
            uint at = line(thread, i);
            int vector = int(thread % VECTORS);
            if (exists(at, i))
                shared[B_START + at / TAPS_Y + at * VECTORS + vector] =
                    decode_b(fetched[i], patch.batch, column(patch, at), int(at % TAPS_Y), tap, step, vector);
        }
    }
};

// Mesa's compiler for Intel crashes on a matrix that shares a structure with other members.
static Sum sums[ROWS * COLUMNS];

struct Worker
{
    int down, across;

    __init(uint subgroup)
    {
        across = int(subgroup % ACROSS);
        down = int(subgroup / ACROSS % DOWN);
        [ForceUnroll] for (int i = 0; i < ROWS * COLUMNS; i++) sums[i] = Sum(0.0);
    }

    // Every index of a matrix must be a literal once unrolled. Otherwise NVIDIA's driver keeps the array in memory.
    [ForceInline] void multiply(int tap_x)
    {
        int a_start = down * ROWS * FRAGMENT_STRIDE + tap_x * DILATION_X * A_STRIDE;
        int b_start = B_START + across * COLUMNS * FRAGMENT_N * B_STRIDE;
        [unroll] for (int unit = 0; unit < VECTORS; unit += FRAGMENT_K / 8) {
            FragmentB b[TAPS_Y * COLUMNS];
            [ForceUnroll] for (int row = 0; row < ROWS + (TAPS_Y - 1) * DILATION_Y; row++) {
                let a = FragmentA.Load<CoopMatMatrixLayout.RowMajor>(shared, a_start + row * FRAGMENT_STRIDE + unit, A_STRIDE);
                [ForceUnroll] for (int tap = 0; tap < TAPS_Y; tap++) {
                    [ForceUnroll] for (int i = 0; i < ROWS; i++) {
                        if (row != i + tap * DILATION_Y) continue;
                        [ForceUnroll] for (int j = 0; j < COLUMNS; j++) {
                            int at = b_start + j * FRAGMENT_N * B_STRIDE + tap * VECTORS + unit;
                            if (i == 0) b[tap * COLUMNS + j] = FragmentB.Load<CoopMatMatrixLayout.ColumnMajor>(shared, at, B_STRIDE);
                            sums[i * COLUMNS + j] = coopMatMulAdd<float, false>(a, b[tap * COLUMNS + j], sums[i * COLUMNS + j]);
                        }
                    }
                }
            }
        }
    }

    [ForceInline] void share_results(int pass)
    {
        [ForceUnroll] for (int i = 0; i < ROWS; i++) {
            if (i == pass) {
                [ForceUnroll] for (int j = 0; j < COLUMNS; j++) {
                    int at = down * FRAGMENT_M * PITCH + (across * COLUMNS + j) * (FRAGMENT_N / 4);
                    sums[i * COLUMNS + j].Store<CoopMatMatrixLayout.RowMajor>(shared, at, PITCH);
                }
            }
        }
    }
};

// The results leave in a pass for each of a subgroup's ROWS. A thread keeps to the same channels in all its runs.
static const int RUNS = TILE_N / WIDTH;
static const int PIXELS_AT_ONCE = INVOCATIONS / RUNS;
static const int RESULT_ROUNDS = (DOWN * FRAGMENT_M + PIXELS_AT_ONCE - 1) / PIXELS_AT_ONCE;

struct Run
{
    int slot, row, run;
    bool exists;

    __init(Patch patch, int pass, int round, uint thread)
    {
        uint pixel = thread / RUNS + round * PIXELS_AT_ONCE;
        int fragment = int(pixel / FRAGMENT_M) * ROWS + pass, across = int(thread % RUNS);
        int y = patch.y + (FLAT ? 0 : fragment), x = patch.x + (FLAT ? fragment * FRAGMENT_M : 0) + int(pixel % FRAGMENT_M);
        slot = int(pixel) * PITCH + across * (WIDTH / 4);
        row = (patch.image * PLACES_Y + y) * PLACES_X + x;
        run = patch.left / WIDTH + across;
        let own = and(thread < PIXELS_AT_ONCE * RUNS, pixel < DOWN * FRAGMENT_M);
        exists = and(and(own, run * WIDTH < N), and(y < PLACES_Y, x < PLACES_X));
    }
};

struct Addends
{
    Fetched_elements fetched[RESULT_ROUNDS];

    [ForceInline] [mutating] void fetch(Patch patch, int pass, uint thread)
    {
        [unroll] for (int i = 0; i < RESULT_ROUNDS; i++) {
            let at = Run(patch, pass, i, thread);
            if (at.exists) fetched[i] = fetch_elements(patch.batch, at.row, at.run);
        }
    }

    [ForceInline] void store(Patch patch, Fetched_columns columns, int pass, uint thread)
    {
        [unroll] for (int i = 0; i < RESULT_ROUNDS; i++) {
            let at = Run(patch, pass, i, thread);
            if (at.exists) {
                float4 x = asfloat(shared[at.slot]), y = asfloat(shared[at.slot + WIDTH / 8]);
                store_results(columns, fetched[i], patch.batch, at.row, at.run, x.x, x.y, x.z, x.w, y.x, y.y, y.z, y.w);
            }
        }
    }
};

[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]
void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)
{
    uint group = group_index(id), thread = local.x;
    if (group >= GROUPS) return;
    let patch = Patch(group);

    Pixels pixels;
    Weights weights;
    pixels.fetch(patch, 0, thread);
    weights.fetch(patch, 0, 0, thread);
    let worker = Worker(spirv_asm { OpCapability GroupNonUniform; result:$$uint = OpLoad builtin(SubgroupId:uint) });
    [loop] for (int step = 0; step < STEPS; step++) {
        pixels.share(patch, step, thread);
        [TAP_LOOP] for (int tap = 0; tap < TAPS_X; tap++) {
            weights.share(patch, tap, step, thread);
            GroupMemoryBarrierWithGroupSync();
            bool last = tap == TAPS_X - 1;
            if (or(!last, step + 1 < STEPS)) weights.fetch(patch, select(last, 0, tap + 1), step + int(last), thread);
            if (and(tap == 0, step + 1 < STEPS)) pixels.fetch(patch, step + 1, thread);
            worker.multiply(tap);
            GroupMemoryBarrierWithGroupSync();
        }
    }

    let columns = fetch_columns(patch.batch, min(patch.left / WIDTH + int(thread % RUNS), (N - 1) / WIDTH));
    Addends next;
    next.fetch(patch, 0, thread);
    [loop] for (int pass = 0; pass < ROWS; pass++) {
        if (pass > 0) GroupMemoryBarrierWithGroupSync();
        worker.share_results(pass);
        let addends = next;
        if (pass + 1 < ROWS) next.fetch(patch, pass + 1, thread);
        GroupMemoryBarrierWithGroupSync();
        addends.store(patch, columns, pass, thread);
    }
    report_overflows();
}
