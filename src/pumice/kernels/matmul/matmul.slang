// A workgroup computes one TILE_M x TILE_N tile of a product, TILE_K of the depth in each step.
//
// Operands go from memory to registers, then to shared memory, where the workers (threads or subgroups) multiply
// them. STAGES steps are in flight in registers, since a small product mostly waits for memory. Where a tile is too
// small to share out, SLICES sets of workers each take a part of every step, and are added up in a fixed order.
//
// A kernel that OVERLAPS loads each fragment from shared memory while the one before is multiplied, also from one step
// to the next. The matrix units then have work while a step's first fragments arrive.
//
// Where registers are few the kernel is LEAN: it loops over a step's depth and over its results, so that no compiler can
// start all their loads at once. It may also do without fetching AHEAD, and leave the waiting to other workgroups.
//
// The generator supplies, for X in a, b:
//   fetch_X(batch, row, step, span)               starts the loads of X_SPAN neighbouring vectors along the depth
//   decode_X(fetched, batch, row, step, span, n)  waits for them, and gives the n-th: 4 floats, 8 halves or 16 bytes
//   An operand with an X_PITCH lies transposed: `row` then counts runs of 8 rows, and `span` is a place in the step.
//   is_wanted(batch)                              whether any of that matrix is stored
// for bytes that are SCALED:
//   scales(batch, quad, step, vector)             the factors of that vector's products with four columns
// and for a run of WIDTH neighbouring results of a row:
//   fetch_columns(batch, run)                     starts the loads that all rows share, such as a bias
//   fetch_elements(batch, row, run)               starts the others, such as a residual
//   store_results(columns, elements, batch, row, run, eight sums)

groupshared uint4 shared[SHARED_UNITS];

// BYTES are summed as integers, until they are SCALED. The depth is then counted in the floats or halves whose room they take.
#if BYTES && !SCALED
typealias Number = int;
#else
typealias Number = float;
#endif
typealias Number4 = vector<Number, 4>;

static const int VECTORS = TILE_K / VECTOR;
static const int PITCH = (TILE_N + RESULT_PADDING) / 4;  // Of a row of results, which reuse the operands' memory.

#if MATRIX_UNITS
#include "matmul_matrix.slang"
#else
#include "matmul_scalar.slang"
#endif

// How the threads share an operand's tile. Neighbouring threads read neighbouring memory. Packed weights are taken
// SPAN vectors at a time, which have their words and their scale in common.
struct Share<let ROWS : int, let SPAN : int, let ALONG_ROWS : bool, let DEPTH_PITCH : int>
{
    static const int SPANS = VECTORS / SPAN;
    static const int ROUNDS = (ROWS * SPANS + INVOCATIONS - 1) / INVOCATIONS;
    int row, span;
    bool exists;

    __init(uint thread, uint round)
    {
        uint item = round * INVOCATIONS + thread;
        row = int(ALONG_ROWS ? item % ROWS : round * (INVOCATIONS / SPANS) + thread / SPANS);
        span = int(ALONG_ROWS ? item / ROWS : thread % SPANS);
        // Of two rows that are stored together, the second must begin in the bank where the first ends.
        if (MATRIX_UNITS == 1 && VECTORS == 4 && SPAN == 1 && !ALONG_ROWS) row = row & ~7 | (row & 1) << 2 | row >> 1 & 3;
        if (DEPTH_PITCH != 0) {
            uint runs = max(ROWS / 8, 1);
            row = int((INVOCATIONS % runs == 0 ? thread : item) % runs);
            span = int(INVOCATIONS % runs == 0 ? round * (INVOCATIONS / runs) + thread / runs : item / runs);
        }
        exists = or((round + 1) * INVOCATIONS <= ROWS * SPANS, item < ROWS * SPANS);
    }

    // Its row of an operand, or its run of rows. Those past the edge repeat the last, and their results are not stored.
    int place(int first, int count)
    {
        int unit = DEPTH_PITCH != 0 ? 8 : 1, own = int(uint(first) / unit) + row;
        return count % ROWS == 0 ? own : min(own, count / unit - 1);
    }

    // In shared memory, given where the tile starts and where its own row would.
    int slot(int start, int row_start) { return DEPTH_PITCH != 0 ? start + span * DEPTH_PITCH + row : row_start + span * SPAN; }
};
typealias ShareA = Share<TILE_M, A_SPAN, A_ALONG_ROWS, A_PITCH>;
typealias ShareB = Share<TILE_N, B_SPAN, B_ALONG_ROWS, B_PITCH>;

struct Tile
{
    int batch, top, left;

    // Neighbouring workgroups share a tile of the larger operand, which then comes from memory only once. With
    // DOWN_LAST nothing is divided by TILES_DOWN, which is slow where that is no constant.
    __init(uint group)
    {
        if (DOWN_LAST) {
            left = int(group % TILES_ACROSS) * TILE_N;
            batch = int(group / TILES_ACROSS % BATCHES);
            top = int(group / (TILES_ACROSS * BATCHES)) * TILE_M;
        } else {
            batch = int(group / (TILES_DOWN * TILES_ACROSS));
            top = int((DOWN_FIRST ? group : group / TILES_ACROSS) % TILES_DOWN) * TILE_M;
            left = int((DOWN_FIRST ? group / TILES_DOWN : group) % TILES_ACROSS) * TILE_N;
        }
    }
};

struct Stage
{
    Fetched_a a[ShareA.ROUNDS];
    Fetched_b b[ShareB.ROUNDS];

    [ForceInline] [mutating] void fetch(Tile tile, int step, int thread)
    {
        [unroll] for (int i = 0; i < ShareA.ROUNDS; i++) {
            let at = ShareA(thread, i);
            if (at.exists) a[i] = fetch_a(tile.batch, at.place(tile.top, M), step, at.span);
        }
        [unroll] for (int i = 0; i < ShareB.ROUNDS; i++) {
            let at = ShareB(thread, i);
            if (at.exists) b[i] = fetch_b(tile.batch, at.place(tile.left, N), step, at.span);
        }
    }

    [ForceInline] void share(Tile tile, int step, int thread, int buffer)
    {
        [unroll] for (int i = 0; i < ShareA.ROUNDS; i++) {
            let at = ShareA(thread, i);
            int slot = buffer + at.slot(a_slot(0), a_slot(at.row));
            if (at.exists)
                [ForceUnroll] for (int n = 0; n < A_SPAN; n++)
                    put(slot + n, decode_a(a[i], tile.batch, at.place(tile.top, M), step, at.span, n));
        }
        [unroll] for (int i = 0; i < ShareB.ROUNDS; i++) {
            let at = ShareB(thread, i);
            int slot = buffer + at.slot(b_slot(0), b_slot(at.row));
            if (at.exists)
                [ForceUnroll] for (int n = 0; n < B_SPAN; n++)
                    put(slot + n, decode_b(b[i], tile.batch, at.place(tile.left, N), step, at.span, n));
        }
    }
};

#if OVERLAPS
// Ends the step before this one, whose last fragments are in registers and are multiplied only now.
// The last loads are repeated and not left out: around a branch, NVIDIA's driver copies every register that is in flight.
[ForceInline] void go_on_to(int step, inout Stage stage, Worker worker, Tile tile, int thread)
{
    worker.all_but_last();
    GroupMemoryBarrierWithGroupSync();
    stage.share(tile, step, thread, 0);
    GroupMemoryBarrierWithGroupSync();
    stage.fetch(tile, min(step + STAGES, STEPS - 1), thread);
    worker.load(0);
    worker.multiply_part(PARTS - 1);
}
#endif

// The results leave in PASSES, each of as many rows as shared memory holds, so that they are stored as vectors.
static const int PASS_ROWS = TILE_M / PASSES;
static const int RUNS = TILE_N / WIDTH;
static const int ROWS_AT_ONCE = INVOCATIONS / RUNS;
static const int RESULT_ROUNDS = (PASS_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;

// A thread keeps to the same columns in all its runs.
struct Run
{
    int slot, row, run;
    bool exists;

    __init(Tile tile, int pass, int round, uint thread)
    {
        int down = int(thread / RUNS) + round * ROWS_AT_ONCE, across = int(thread % RUNS);
        slot = down * PITCH + across * (WIDTH / 4);
        row = tile.top + pass * PASS_ROWS + down;
        run = tile.left / WIDTH + across;
        exists = and(and(thread < ROWS_AT_ONCE * RUNS, down < PASS_ROWS), and(row < M, run * WIDTH < N));
    }
};

float4 sum_of_slices(int slot)
{
    var sum = bit_cast<Number4>(shared[slot]);
    [unroll] for (int slice = 1; slice < SLICES; slice++)
        sum += bit_cast<Number4>(shared[slot + slice * PASS_ROWS * PITCH]);
    return float4(sum);
}

[ForceInline] void store_run(Tile tile, Run at, Fetched_columns columns, Fetched_elements elements)
{
    float4 x = sum_of_slices(at.slot), y = WIDTH == 8 ? sum_of_slices(at.slot + 1) : x;
    store_results(columns, elements, tile.batch, at.row, at.run, x.x, x.y, x.z, x.w, y.x, y.y, y.z, y.w);
}

[ForceInline] void store_in_turn(Tile tile, int pass, int thread)
{
    [loop] for (int i = 0; i < RESULT_ROUNDS; i++) {
        let at = Run(tile, pass, i, thread);
        if (at.exists) store_run(tile, at, fetch_columns(tile.batch, at.run), fetch_elements(tile.batch, at.row, at.run));
    }
}

struct Epilogue
{
    Fetched_columns columns;
    Fetched_elements elements[RESULT_ROUNDS];

    [ForceInline] [mutating] void fetch(Tile tile, int pass, int thread)
    {
        [unroll] for (int i = 0; i < RESULT_ROUNDS; i++) {
            let at = Run(tile, pass, i, thread);
            if (at.exists) elements[i] = fetch_elements(tile.batch, at.row, at.run);
        }
    }

    [ForceInline] [mutating] void start(Tile tile, int thread)
    {
        let at = Run(tile, 0, 0, thread);
        if (at.exists) columns = fetch_columns(tile.batch, at.run);
        fetch(tile, 0, thread);
    }

    [ForceInline] void store(Tile tile, int pass, int thread)
    {
        [unroll] for (int i = 0; i < RESULT_ROUNDS; i++) {
            let at = Run(tile, pass, i, thread);
            if (at.exists) store_run(tile, at, columns, elements[i]);
        }
    }
};

[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]
void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)
{
    uint group = group_index(id);
    int thread = int(local.x);
    if (group >= GROUPS) return;
    let tile = Tile(group);
    if (!is_wanted(tile.batch)) return;

    Stage stages[STAGES];
    [ForceUnroll] for (int s = 0; s < STAGES; s++)
        if (AHEAD && s < STEPS) stages[s].fetch(tile, s, thread);

    // With few results to a thread, what is added to them is read now, which saves a trip to memory at the end.
    Epilogue next;
    if (EARLY) next.start(tile, thread);

    var worker = Worker(thread);
#if OVERLAPS
    stages[0].share(tile, 0, thread, 0);
    if (STAGES < STEPS) stages[0].fetch(tile, STAGES, thread);
    GroupMemoryBarrierWithGroupSync();
    worker.load(0);
    static const int LOOPED = (STEPS - 1) / STAGES * STAGES;
    [STEP_LOOP] for (int first = 0; first < LOOPED; first += STAGES)
        [ForceUnroll] for (int s = 1; s <= STAGES; s++) go_on_to(first + s, stages[s % STAGES], worker, tile, thread);
    [ForceUnroll] for (int step = LOOPED + 1; step < STEPS; step++) go_on_to(step, stages[step % STAGES], worker, tile, thread);
    worker.all_but_last();
    worker.multiply_part(PARTS - 1);
    GroupMemoryBarrierWithGroupSync();
#else
    [STEP_LOOP] for (int first = 0; first < STEPS; first += STAGES) {
        [ForceUnroll] for (int s = 0; s < STAGES; s++) {
            int step = first + s;
            if (STEPS % STAGES == 0 || step < STEPS) {
                int buffer = (step & (BUFFERS - 1)) * (SHARED_OPERANDS / BUFFERS);
                if (!AHEAD) stages[s].fetch(tile, step, thread);
                stages[s].share(tile, step, thread, buffer);
                GroupMemoryBarrierWithGroupSync();
                if (AHEAD && step + STAGES < STEPS) stages[s].fetch(tile, step + STAGES, thread);
                worker.multiply(buffer, tile.batch, tile.left, step);
                if (BUFFERS == 1) GroupMemoryBarrierWithGroupSync();
            }
        }
    }
#endif

    if (!LEAN && !EARLY) next.start(tile, thread);
    [loop] for (int pass = 0; pass < PASSES; pass++) {
        if (BUFFERS == 2 || pass > 0) GroupMemoryBarrierWithGroupSync();
        worker.share_results(pass);
        let epilogue = next;
        if (!LEAN && pass + 1 < PASSES) next.fetch(tile, pass + 1, thread);
        GroupMemoryBarrierWithGroupSync();
        if (LEAN) store_in_turn(tile, pass, thread);
        else epilogue.store(tile, pass, thread);
    }
    report_overflows();
}
