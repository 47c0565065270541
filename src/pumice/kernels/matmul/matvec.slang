// A product with few rows, whose time goes to reading the weights. A workgroup takes ROWS rows and TILE_N columns.
//
// A team of LANES threads takes COLUMNS columns. In each step a thread takes RUN neighbouring weights of each, straight
// from memory to its registers, with STAGES steps in flight. The rows are prepared once for the whole workgroup, a
// CHUNK of steps at a time, and wait in shared memory.
//
// All goes in units of 16 along the depth. Packed weights have one scale and offset for a unit, so only their levels
// are multiplied. With INTEGERS, a unit of a row becomes 16-bit fixed point under a scale of its own, and each of its
// two bytes meets four levels in one instruction.
//
// The generator supplies:
//   fetch_a(batch, row, unit)                        starts the loads of a unit of a row
//   decode_a(fetched, batch, row, unit, quad)        four of its values
//   statistic(fetched, batch, row, unit)             with a NORM, its part of the sum by which results are scaled
//   fetch_b(batch, column, step, lane)               starts the loads of a run of weights
//   levels(fetched, batch, column, step, lane, n)    the run's n-th four, or with INTEGERS its n-th 16 as signed bytes
//   line(fetched, batch, column, step, lane, unit)   if they are PACKED, their scale and offset
// and the functions that store results, as for matmul.slang.

static const int TEAMS = INVOCATIONS / LANES;
static const int TILE_N = TEAMS * COLUMNS;
static const int UNITS = RUN / 16;
static const int VECTORS = 4 - 2 * INTEGERS;  // That a prepared unit takes.
static const int CHUNK_UNITS = CHUNK * LANES * UNITS;
static const int PITCH = CHUNK * LANES + 1;  // A team reads neighbours, and those that are written together spread out.

#if NORM
typealias Factors = float4;
#else
typealias Factors = float2;
#endif

groupshared uint4 vectors[ROWS * UNITS * VECTORS * PITCH];
groupshared Factors factors[ROWS * UNITS * PITCH];

static const int SUMS = COLUMNS + NORM;
static const int SUMS_PITCH = LANES + 1;
groupshared float partial_sums[ROWS * SUMS * TEAMS * SUMS_PITCH];

#if INTEGERS

static const float LARGEST = 127 * 256 + 127;  // With both bytes signed.
static const float ROUNDER = 12582912.0 + 128;  // Leaves a number in the low bits, and carries if its low byte is negative.

int add_products(int sum, uint4 a, uint4 b)
{
    [ForceUnroll] for (int i = 0; i < 4; i++) {
        let x = a[i];
        let y = b[i];
        sum += spirv_asm
        {
            OpCapability DotProduct;
            OpCapability DotProductInput4x8BitPacked;
            OpExtension "SPV_KHR_integer_dot_product";
            result:$$int = OpSDot $x $y PackedVectorFormat4x8Bit
        };
    }
    return sum;
}

#endif

// Sixteen values of a row.
struct Unit
{
    uint4 bits[VECTORS];
    float scale, sum, statistic;

#if INTEGERS
    [ForceInline] __init(float4 x[4])
    {
        // Compared as bits, a NaN or an infinity wins, and reaches the result through the scale.
        var peaks = uint4(asuint(1e-30));
        [ForceUnroll] for (int i = 0; i < 4; i++) peaks = max(peaks, asuint(x[i]) & ~math::SIGN);
        let peak = asfloat(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
        let stretch = LARGEST / peak;
        uint4 high, low;
        [ForceUnroll] for (int i = 0; i < 4; i++) {
            let whole = asuint(mad(x[i], stretch, ROUNDER));
            let pairs = whole.xy & 0xffff | whole.zw << 16;
            high[i] = pairs.x >> 8 & 0x00ff00ff | pairs.y & 0xff00ff00;
            low[i] = (pairs.x & 0x00ff00ff | pairs.y << 8 & 0xff00ff00) ^ 0x80808080;
        }
        bits = { high, low };
        scale = peak * (1 / LARGEST);
        sum = times(uint4(0x01010101)) * scale;
        statistic = 0.0;
    }

    [ForceInline] float times(uint4 bytes) { return float(add_products(add_products(0, bits[0], bytes) * 256, bits[1], bytes)); }
#else
    [ForceInline] __init(float4 x[4])
    {
        let sums = x[0] + x[1] + (x[2] + x[3]);
        bits = { asuint(x[0]), asuint(x[1]), asuint(x[2]), asuint(x[3]) };
        scale = 1.0;
        sum = sums.x + sums.y + (sums.z + sums.w);
        statistic = 0.0;
    }
#endif

    [ForceInline] __init(int row, int unit, int run)
    {
        int at = row * UNITS + unit;
        [ForceUnroll] for (int v = 0; v < VECTORS; v++) bits[v] = vectors[(at * VECTORS + v) * PITCH + run];
        let own = PACKED + NORM > 0 ? factors[at * PITCH + run] : Factors(0.0);
        scale = own[0];
        sum = own[1];
        statistic = own[2 * NORM];
    }

    [ForceInline] void share(int row, int unit, int run)
    {
        int at = row * UNITS + unit;
        [ForceUnroll] for (int v = 0; v < VECTORS; v++) vectors[(at * VECTORS + v) * PITCH + run] = bits[v];
#if NORM
        factors[at * PITCH + run] = float4(scale, sum, statistic, 0.0);
#elif PACKED
        factors[at * PITCH + run] = float2(scale, sum);
#endif
    }
};

struct Tile
{
    int batch, top, left;

    // Neighbouring workgroups share their weights, which then come from memory only once.
    __init(uint group)
    {
        batch = int(group / (TILES_DOWN * TILES_ACROSS));
        top = int(group % TILES_DOWN) * ROWS;
        left = int(group / TILES_DOWN % TILES_ACROSS) * TILE_N;
    }

    // Those past the edge repeat the last one. Their results are not stored.
    int row(int offset) { return M % ROWS == 0 ? top + offset : min(top + offset, M - 1); }
    int column(int offset) { return N % TILE_N == 0 ? left + offset : min(left + offset, N - 1); }
};

// One thread's unit of a chunk, on its way to shared memory.
struct Item
{
    static const int ROUNDS = (ROWS * CHUNK_UNITS + INVOCATIONS - 1) / INVOCATIONS;
    int row, within, unit;
    bool exists;

    __init(int first_step, int round, uint thread)
    {
        uint item = round * INVOCATIONS + thread;
        row = ROWS == 1 ? 0 : int(item / CHUNK_UNITS);
        within = int(ROWS == 1 ? item : item % CHUNK_UNITS);
        unit = first_step * LANES * UNITS + within;
        let in_chunk = or((round + 1) * INVOCATIONS <= ROWS * CHUNK_UNITS, item < ROWS * CHUNK_UNITS);
        exists = and(in_chunk, or(CHUNK * LANES == RUNS, unit < RUNS * UNITS));
    }

    [ForceInline] Fetched_a fetch(Tile tile) { return fetch_a(tile.batch, tile.row(row), unit); }

    [ForceInline] void share(Tile tile, Fetched_a fetched)
    {
        float4 values[4];
        [ForceUnroll] for (int i = 0; i < 4; i++) values[i] = decode_a(fetched, tile.batch, tile.row(row), unit, i);
        var prepared = Unit(values);
        prepared.statistic = statistic(fetched, tile.batch, tile.row(row), unit);
        prepared.share(row, int(uint(within) % UNITS), int(uint(within) / UNITS));
    }
};

struct Chunk
{
    Fetched_a held[Item.ROUNDS];

    [ForceInline] [mutating] void fetch(Tile tile, int first_step, int thread)
    {
        [ForceUnroll] for (int i = 0; i < Item.ROUNDS; i++) {
            let item = Item(first_step, i, thread);
            if (!LEAN && item.exists) held[i] = item.fetch(tile);
        }
    }

    [ForceInline] void share(Tile tile, int first_step, int thread)
    {
        [ITEM_LOOP] for (int i = 0; i < Item.ROUNDS; i++) {
            let item = Item(first_step, i, thread);
            if (item.exists) item.share(tile, LEAN ? item.fetch(tile) : held[i]);
        }
        GroupMemoryBarrierWithGroupSync();
    }
};

struct Weights
{
    Fetched_b runs[COLUMNS];
};

struct Worker
{
    int team, lane;
    float sums[ROWS][SUMS];

    __init(uint thread)
    {
        team = int(thread / LANES);
        lane = int(thread % LANES);
        [ForceUnroll] for (int r = 0; r < ROWS; r++)
            [ForceUnroll] for (int c = 0; c < SUMS; c++) sums[r][c] = 0.0;
    }

    bool has_run(int step) { return RUNS % LANES == 0 ? step < STEPS : step * LANES + lane < RUNS; }

    [ForceInline] void fetch(Tile tile, int step, inout Weights weights)
    {
        if (has_run(step))
            [ForceUnroll] for (int c = 0; c < COLUMNS; c++)
                weights.runs[c] = fetch_b(tile.batch, tile.column(team * COLUMNS + c), step, lane);
    }

    [ForceInline] float add_unit(float sum, Unit x, Fetched_b run, int batch, int column, int step, int unit)
    {
#if INTEGERS
        let product = x.times(levels(run, batch, column, step, lane, unit)) * x.scale;
#else
        var product = PACKED == 1 ? 0.0 : sum;
        [ForceUnroll] for (int v = 0; v < 4; v++) {
            let a = asfloat(x.bits[v]);
            let b = levels(run, batch, column, step, lane, 4 * unit + v);
            product = mad(a.w, b.w, mad(a.z, b.z, mad(a.y, b.y, mad(a.x, b.x, product))));
        }
#endif
#if PACKED
        let own = line(run, batch, column, step, lane, unit);
        return mad(product, own.x, OFFSETS ? mad(x.sum, own.y, sum) : sum);
#else
        return product;
#endif
    }

    [ForceInline] [mutating] void multiply(Tile tile, int first_step, int step, Weights weights)
    {
        if (has_run(step))
            [ForceUnroll] for (int unit = 0; unit < UNITS; unit++)
                [ForceUnroll] for (int r = 0; r < ROWS; r++) {
                    let x = Unit(r, unit, (step - first_step) * LANES + lane);
                    [ForceUnroll] for (int c = 0; c < COLUMNS; c++) {
                        let column = tile.column(team * COLUMNS + c);
                        sums[r][c] = add_unit(sums[r][c], x, weights.runs[c], tile.batch, column, step, unit);
                    }
                    if (NORM == 1) sums[r][SUMS - 1] += x.statistic;
                }
    }

    [ForceInline] void share_sums()
    {
        [ForceUnroll] for (int r = 0; r < ROWS; r++)
            [ForceUnroll] for (int c = 0; c < SUMS; c++)
                partial_sums[((r * SUMS + c) * TEAMS + team) * SUMS_PITCH + lane] = sums[r][c];
    }
};

// In a fixed order, so that replays agree to the bit.
float sum_of_team(int row, int team, int number)
{
    int first = ((row * SUMS + number) * TEAMS + team) * SUMS_PITCH;
    var sums = float2(0.0);
    [ITEM_LOOP] for (int lane = 0; lane < LANES; lane += 2) sums += float2(partial_sums[first + lane], partial_sums[first + lane + 1]);
    return sums.x + sums.y;
}

// The first threads each store two neighbouring results.
struct Pair
{
    int down, across, row, run;
    bool exists;

    __init(Tile tile, uint thread)
    {
        down = int(thread / (TILE_N / 2));
        across = int(thread % (TILE_N / 2));
        row = tile.top + down;
        run = tile.left / 2 + across;
        exists = and(down < ROWS, and(row < M, 2 * run < N));
    }

    float result(uint i) { return sum_of_team(down, int((2 * across + i) / COLUMNS), int((2 * across + i) % COLUMNS)); }
};

[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]
void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)
{
    uint group = group_index(id);
    int thread = int(local.x);
    if (group >= GROUPS) return;
    let tile = Tile(group);
    if (!is_wanted(tile.batch)) return;
    let pair = Pair(tile, thread);
    var worker = Worker(thread);

    // Loads come back in their order, so the rows go first, and are prepared while the weights are on their way.
    Chunk chunk;
    chunk.fetch(tile, 0, thread);
    Weights stages[STAGES];
    [ForceUnroll] for (int s = 0; s < STAGES; s++)
        if (!LEAN) worker.fetch(tile, s, stages[s]);
    chunk.share(tile, 0, thread);
    if (CHUNK < STEPS) chunk.fetch(tile, CHUNK, thread);

    Fetched_columns columns;
    Fetched_elements elements;
    if (!LEAN && pair.exists) {
        columns = fetch_columns(tile.batch, pair.run);
        elements = fetch_elements(tile.batch, pair.row, pair.run);
    }

    int first_step = 0;
    [loop] for (int step = 0; step < STEPS; step += STAGES) {
        if (CHUNK < STEPS && step == first_step + CHUNK) {
            first_step = step;
            GroupMemoryBarrierWithGroupSync();
            chunk.share(tile, step, thread);
            chunk.fetch(tile, step + CHUNK, thread);
        }
        [ForceUnroll] for (int s = 0; s < STAGES; s++) {
            if (LEAN) worker.fetch(tile, step + s, stages[s]);
            worker.multiply(tile, first_step, step + s, stages[s]);
            if (!LEAN && STAGES < STEPS) worker.fetch(tile, step + s + STAGES, stages[s]);
        }
    }

    worker.share_sums();
    GroupMemoryBarrierWithGroupSync();
    if (pair.exists) {
        if (LEAN) {
            columns = fetch_columns(tile.batch, pair.run);
            elements = fetch_elements(tile.batch, pair.row, pair.run);
        }
        let total = NORM == 1 ? sum_of_team(pair.down, 0, SUMS - 1) : 0.0;
        store_results(columns, elements, tile.batch, pair.row, pair.run, pair.result(0), pair.result(1), total);
    }
    report_overflows();
}
