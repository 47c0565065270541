// Attention on the matrix units, with half operands and float sums.
//
// A subgroup takes BANDS bands of M queries through its split of each step, KEY_TILES tiles of N keys. Scores, peaks
// and sums all stay in accumulator tiles, in which a row's peak fills the row. Three things need to know how a tile
// is spread over threads: an element's position, a reduction along rows, and turning scores into an operand.
// NV matrix 2 does them in registers, and without it they go through shared memory.
//
// Where registers are few, SLICES subgroups work out the same scores, and each takes some of the result's columns. A
// LEAN kernel also leaves its queries in shared memory, and fetches nothing ahead.
//
// A DEEP head is more than a subgroup can hold. Each slice then has only some columns of the queries too, and the
// slices add up their products in shared memory. To leave room for that, a step's values take the place of its keys.

#include "attention_softmax.slang"

using namespace linalg;

#ifdef BFLOAT16
typealias Element = BFloat16;
#else
typealias Element = half;
#endif

typealias Tile = CoopMat<float, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixAccumulator>;
typealias Left = CoopMat<Element, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<Element, MemoryScope.Subgroup, N, N, CoopMatMatrixUse.MatrixB>;
static const let BY_ROWS = CoopMatMatrixLayout.RowMajor;
static const let BY_COLUMNS = CoopMatMatrixLayout.ColumnMajor;

static const int SUBGROUPS = INVOCATIONS / SUBGROUP;
static const int HALVES = N / 8;  // Vectors in a row of an operand tile.
static const int FLOATS = N / 4;  // And of an accumulator tile.

// A spare vector in each row spreads a tile's rows over the banks.
static const int KEY_STRIDE = DEPTH_TILES * HALVES + 1;
static const int VALUE_STRIDE = WIDTH_TILES * HALVES + 1;
static const int SCRATCH_STRIDE = FLOATS + 1;
static const int VALUES_AT = DEEP ? 0 : STEP * KEY_STRIDE;
static const int PRODUCTS_AT = DEEP && KEY_STRIDE > VALUE_STRIDE ? STEP * KEY_STRIDE : VALUES_AT + STEP * VALUE_STRIDE;
static const int PRODUCTS = DEEP ? BANDS * KEY_TILES * M * SCRATCH_STRIDE : 0;  // Vectors that a subgroup leaves there.
static const int QUERIES_AT = LEAN ? PRODUCTS_AT + SUBGROUPS * PRODUCTS : 0;
static const int OWN_DEPTH = DEEP ? DEPTH_TILES / SLICES : DEPTH_TILES;  // Tiles of a band's queries, in one subgroup.
static const int OWN_TILES = WIDTH_TILES / SLICES;  // And of its results.

float larger(float a, float b) { return max(a, b); }
float added(float a, float b) { return a + b; }
int key_tile(int first_key) { return int(uint(first_key) / N); }

#if IN_REGISTERS

// Slang's MapElement gives invalid SPIR-V for a closure over two matrices, so what is needed goes as operands.
typealias Elementwise = functype(uint, uint, float, float, int, int, int) -> float;

[ForceInline]
Tile each(Elementwise function, Tile a, Tile b, int x, int y, int z)
{
    return spirv_asm
    {
        OpCapability CooperativeMatrixPerElementOperationsNV;
        OpExtension "SPV_NV_cooperative_matrix2";
        result:$$Tile = OpCooperativeMatrixPerElementOpNV $a $function $b $x $y $z
    };
}

float splice_at(uint r, uint c, float a, float b, int columns, int y, int z) { return select(int(c) < columns, a, b); }

float bias_at(uint r, uint c, float a, float b, int batch, int i, int j)
{
    return load_bias(batch, i + int(r), key_tile(j), int(c));
}

float score_at(uint r, uint c, float product, float bias, int batch, int i, int j)
{
    return score(batch, i + int(r), key_tile(j), int(c), product, bias);
}

struct Layout
{
    __init(int thread) {}
    void recall() {}

    [ForceInline] Tile biases(int batch, int i, int j) { return each(bias_at, Tile(0.0), Tile(0.0), batch, i, j); }
    [ForceInline] Tile scores(int batch, int i, int j, Tile x, Tile biases) { return each(score_at, x, biases, batch, i, j); }
    [ForceInline] Tile splice(Tile left, int columns, Tile right) { return each(splice_at, left, right, columns, 0, 0); }
    [ForceInline] Tile row_peaks(Tile x) { return x.ReduceRow<N>(larger); }
    [ForceInline] Tile row_sums(Tile x) { return x.ReduceRow<N>(added); }
    [ForceInline] Left operand(Tile x) { return Left(x); }
};

#else

static const int SPARE_AT = SUBGROUPS * M * SCRATCH_STRIDE;  // A LEAN kernel keeps the positions there.
groupshared uint4 scratch[SPARE_AT + (LEAN ? M * SCRATCH_STRIDE : 0)];

// Four weights as bfloat16. One that is NaN is also in its row's sum, so nothing is lost if it comes out as zero.
uint2 rounded_pairs(uint4 floats)
{
    let bits = floats + 0x7fff + (floats >> 16 & 1);
    return bits.xz >> 16 | bits.yw & 0xffff0000;
}

// Each element holds its own row * N + column. As a member of Layout, it would crash Mesa's compiler for Intel.
static Tile positions;

struct Layout
{
    int base;  // Of this subgroup's scratch.
    int lane;

    __init(int thread)
    {
        base = int(uint(thread) / SUBGROUP) * M * SCRATCH_STRIDE;
        lane = int(uint(thread) % SUBGROUP);
        let at = LEAN ? SPARE_AT : base;
        for (uint item = LEAN ? thread : lane; item < M * FLOATS; item += LEAN ? INVOCATIONS : SUBGROUP)
            scratch[at + item / FLOATS * SCRATCH_STRIDE + item % FLOATS] = asuint(float4(4 * item + uint4(0, 1, 2, 3)));
        GroupMemoryBarrierWithWaveSync();
        if (!LEAN)
            positions = Tile.Load<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
    }

    // Read afresh in each step, neither they nor what follows from them stay in registers.
    [ForceInline]
    void recall()
    {
        if (LEAN)
            positions = Tile.Load<BY_ROWS>(scratch, SPARE_AT, SCRATCH_STRIDE);
    }

    [ForceInline] int row(int n) { return int(uint(positions[n]) / N); }
    [ForceInline] int column(int n) { return int(uint(positions[n]) % N); }

    [ForceInline]
    Tile biases(int batch, int i, int j)
    {
        var result = Tile(0.0);
        for (int n = 0; n < Tile.GetLength(); n++)
            result[n] = load_bias(batch, i + row(n), key_tile(j), column(n));
        return result;
    }

    [ForceInline]
    Tile scores(int batch, int i, int j, Tile products, Tile biases)
    {
        for (int n = 0; n < Tile.GetLength(); n++)
            products[n] = score(batch, i + row(n), key_tile(j), column(n), products[n], biases[n]);
        return products;
    }

    [ForceInline]
    Tile splice(Tile left, int columns, Tile right)
    {
        for (int n = 0; n < Tile.GetLength(); n++)
            left[n] = select(column(n) < columns, left[n], right[n]);
        return left;
    }

    [ForceInline]
    Tile along_rows<let PEAKS : bool>(Tile x)
    {
        GroupMemoryBarrierWithWaveSync();
        x.Store<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
        GroupMemoryBarrierWithWaveSync();
        for (int r = lane; r < M; r += SUBGROUP)
        {
            let first = base + r * SCRATCH_STRIDE;
            var all = asfloat(scratch[first]);
            [unroll]
            for (int v = 1; v < FLOATS; v++)
                all = PEAKS ? max(all, asfloat(scratch[first + v])) : all + asfloat(scratch[first + v]);
            let one = PEAKS ? max(max(all.x, all.y), max(all.z, all.w)) : all.x + all.y + (all.z + all.w);
            [unroll]
            for (int v = 0; v < FLOATS; v++)
                scratch[first + v] = asuint(one);
        }
        GroupMemoryBarrierWithWaveSync();
        return Tile.Load<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
    }

    [ForceInline] Tile row_peaks(Tile x) { return along_rows<true>(x); }
    [ForceInline] Tile row_sums(Tile x) { return along_rows<false>(x); }

    [ForceInline]
    Left operand(Tile x)
    {
        GroupMemoryBarrierWithWaveSync();
#ifdef BFLOAT16
        // Few devices have accumulators of this type, so each row is rounded where it lies.
        x.Store<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
        GroupMemoryBarrierWithWaveSync();
        for (int r = lane; r < M; r += SUBGROUP)
        {
            let first = base + r * SCRATCH_STRIDE;
            [unroll]
            for (int v = 0; v < HALVES; v++)
                scratch[first + v] = uint4(rounded_pairs(scratch[first + 2 * v]), rounded_pairs(scratch[first + 2 * v + 1]));
        }
#else
        CoopMat<half, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixAccumulator>(x)
            .Store<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
#endif
        GroupMemoryBarrierWithWaveSync();
        return Left.Load<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
    }
};

#endif

[ForceInline]
Tile weigh(Tile scores, Tile peaks)
{
    for (int n = 0; n < Tile.GetLength(); n++)
        scores[n] = weigh(scores[n], peaks[n]);
    return scores;
}

[ForceInline]
Tile larger_of(Tile a, Tile b)
{
    for (int n = 0; n < Tile.GetLength(); n++)
        a[n] = max(a[n], b[n]);
    return a;
}

[ForceInline]
Left shared_queries(int row, int d) { return Left.Load<BY_ROWS>(tile, QUERIES_AT + row * KEY_STRIDE + d * HALVES, KEY_STRIDE); }

// Every slice adds the same terms in the same order, so they all get the same scores.
[ForceInline]
void add_over_slices(inout Tile products[BANDS][KEY_TILES], int subgroup, int slice)
{
    [unroll]
    for (int n = 0; n < BANDS * KEY_TILES; n++)
    {
        let at = PRODUCTS_AT + subgroup * PRODUCTS + n * M * SCRATCH_STRIDE;
        products[n / KEY_TILES][n % KEY_TILES].Store<BY_ROWS>(tile, at, SCRATCH_STRIDE);
    }
    GroupMemoryBarrierWithGroupSync();
    [unroll]
    for (int n = 0; n < BANDS * KEY_TILES; n++)
    {
        let at = PRODUCTS_AT + (subgroup - slice * PARTS) * PRODUCTS + n * M * SCRATCH_STRIDE;
        var sum = Tile.Load<BY_ROWS>(tile, at, SCRATCH_STRIDE);
        [PART_LOOP]
        for (int other = 1; other < SLICES; other++)
            sum = sum + Tile.Load<BY_ROWS>(tile, at + other * PARTS * PRODUCTS, SCRATCH_STRIDE);
        products[n / KEY_TILES][n % KEY_TILES] = sum;
    }
}

[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]
void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)
{
    if (group_index(id) >= GROUPS)
        return;
    let place = place_of(group_index(id));
    let batch = place.batch;
    let thread = int(local.x);
    let split = int(local.x / SUBGROUP % PARTS);
    let slice = SLICES == 1 ? 0 : int(local.x / (SUBGROUP * PARTS) % SLICES);
    let row = int(local.x / (SUBGROUP * PARTS * SLICES)) * BANDS * M;
    let offset = split * KEY_TILES * N;
    let first_depth = DEEP ? slice * OWN_DEPTH : 0;

    Staging<Queries, ROWS, DEPTH_TILES * HALVES> first_queries;
    Staging<Keys, STEP, DEPTH_TILES * HALVES> next_keys;
    Staging<Values, STEP, WIDTH_TILES * HALVES> next_values;
    first_queries.fetch(batch, place.first_row, thread);
    if (!LEAN)
    {
        next_keys.fetch(batch, 0, thread);
        next_values.fetch(batch, 0, thread);
    }
    let layout = Layout(thread);
    Tile biases[BANDS][KEY_TILES];
    [unroll]
    for (int b = 0; b < (LEAN ? 0 : BANDS); b++)
        [unroll]
        for (int t = 0; t < KEY_TILES; t++)
            biases[b][t] = layout.biases(batch, place.first_row + row + b * M, offset + t * N);
    let reach = reach_of(place, thread);

    first_queries.publish(batch, place.first_row, thread, QUERIES_AT, KEY_STRIDE);
    GroupMemoryBarrierWithGroupSync();
    Left queries[BANDS][OWN_DEPTH];
    Tile results[BANDS][OWN_TILES];
    Tile peaks[BANDS];
    Tile sums[BANDS];  // Added along rows only at the end.
    [unroll]
    for (int b = 0; b < BANDS; b++)
    {
        [unroll]
        for (int d = 0; d < (LEAN ? 0 : OWN_DEPTH); d++)
            queries[b][d] = shared_queries(row + b * M, first_depth + d);
        [unroll]
        for (int e = 0; e < OWN_TILES; e++)
            results[b][e] = Tile(0.0);
        peaks[b] = Tile(LOWEST);
        sums[b] = Tile(0.0);
    }

    for (int start = 0; start < reach.end; start = reach.after(start))
    {
        GroupMemoryBarrierWithGroupSync();
        if (LEAN)
            next_keys.fetch(batch, start, thread);
        if (LEAN && !DEEP)
            next_values.fetch(batch, start, thread);
        next_keys.publish(batch, start, thread, 0, KEY_STRIDE);
        if (!DEEP)
            next_values.publish(batch, start, thread, VALUES_AT, VALUE_STRIDE);
        GroupMemoryBarrierWithGroupSync();
        let next = reach.after(start);
        let more = !LEAN && next < reach.end;
        if (more)
        {
            next_keys.fetch(batch, next, thread);
            if (!DEEP)
                next_values.fetch(batch, next, thread);
        }

        Tile scores[BANDS][KEY_TILES];
        [unroll]
        for (int d = 0; d < OWN_DEPTH; d++)
            [unroll]
            for (int t = 0; t < KEY_TILES; t++)
            {
                let at = (offset + t * N) * KEY_STRIDE + (first_depth + d) * HALVES;
                let keys = Right.Load<BY_COLUMNS>(tile, at, KEY_STRIDE);
                [unroll]
                for (int b = 0; b < BANDS; b++)
                {
                    let band = LEAN ? shared_queries(row + b * M, first_depth + d) : queries[b][d];
                    scores[b][t] = coopMatMulAdd<float, false>(band, keys, d == 0 ? Tile(0.0) : scores[b][t]);
                }
            }
        if (DEEP)
        {
            add_over_slices(scores, int(local.x / SUBGROUP), slice);  // Past its barrier, nothing reads the keys.
            if (LEAN)
                next_values.fetch(batch, start, thread);
            next_values.publish(batch, start, thread, VALUES_AT, VALUE_STRIDE);
            if (more)
                next_values.fetch(batch, next, thread);
        }

        layout.recall();
        Left weights[BANDS][KEY_TILES];
        [unroll]
        for (int b = 0; b < BANDS; b++)
        {
            let i = place.first_row + row + b * M;
            let j = start + offset;
            [unroll]
            for (int t = 0; t < KEY_TILES; t++)
            {
                let bias = LEAN ? layout.biases(batch, i, j + t * N) : biases[b][t];
                scores[b][t] = layout.scores(batch, i, j + t * N, scores[b][t], bias);
            }
            if (BIASED && more)
                [unroll]
                for (int t = 0; t < KEY_TILES; t++)
                    biases[b][t] = layout.biases(batch, i, next + offset + t * N);
            if (RAGGED && start + STEP > KEYS)
                [unroll]
                for (int t = 0; t < KEY_TILES; t++)
                    scores[b][t] = layout.splice(scores[b][t], KEYS - j - t * N, Tile(-math::infinity()));

            var higher = peaks[b];
            [unroll]
            for (int t = 0; t < KEY_TILES; t++)
                higher = larger_of(higher, scores[b][t]);
            higher = layout.row_peaks(higher);
            let shrink = weigh(peaks[b], higher);
            peaks[b] = higher;
            sums[b] = sums[b] * shrink;
            [unroll]
            for (int e = 0; e < OWN_TILES; e++)
                results[b][e] = results[b][e] * shrink;
            [unroll]
            for (int t = 0; t < KEY_TILES; t++)
            {
                let weight = weigh(scores[b][t], higher);
                sums[b] = sums[b] + weight;
                weights[b][t] = layout.operand(weight);
            }
        }

        if (DEEP)
            GroupMemoryBarrierWithGroupSync();
        [unroll]
        for (int t = 0; t < KEY_TILES; t++)
            [unroll]
            for (int e = 0; e < OWN_TILES; e++)
            {
                let at = VALUES_AT + (offset + t * N) * VALUE_STRIDE + (e * SLICES + slice) * HALVES;
                let values = Right.Load<BY_ROWS>(tile, at, VALUE_STRIDE);
                [unroll]
                for (int b = 0; b < BANDS; b++)
                    results[b][e] = coopMatMulAdd<float, false>(weights[b][t], values, results[b][e]);
            }
    }

    GroupMemoryBarrierWithGroupSync();
    layout.recall();
    [unroll]
    for (int b = 0; b < BANDS; b++)
    {
        let totals = layout.splice(peaks[b], 1, layout.row_sums(sums[b]));
        if (slice == 0)
            totals.Store<BY_ROWS>(tile, part_row(split, row + b * M) + PASS_VECTORS, PART_STRIDE);
    }
    [unroll]
    for (int first = 0; first < WIDTH_TILES; first += PASS_VECTORS / FLOATS)
    {
        if (first > 0)
            GroupMemoryBarrierWithGroupSync();
        [unroll]
        for (int b = 0; b < BANDS; b++)
            [unroll]
            for (int e = 0; e < PASS_VECTORS / FLOATS / SLICES; e++)
                results[b][first / SLICES + e]
                    .Store<BY_ROWS>(tile, part_row(split, row + b * M) + (e * SLICES + slice) * FLOATS, PART_STRIDE);
        GroupMemoryBarrierWithGroupSync();
        merge_parts(place, thread, first * FLOATS);
    }
    report_overflows();
}
