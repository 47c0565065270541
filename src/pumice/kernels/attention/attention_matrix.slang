// Attention on the matrix units, with half operands and float sums.
//
// A subgroup takes BANDS bands of M queries through its split of each step, KEY_TILES tiles of N keys. Scores, peaks
// and sums all stay in accumulator tiles, in which a row's peak fills the row.
//
// A peak need only be near its row's highest score. It stays as it is until some score is more than SLACK above it, so
// that most steps neither reduce along rows nor scale the results.
//
// Where registers are few for the head, SLICES subgroups work out the same scores, and each takes some of the result's
// columns. A LEAN kernel also leaves its queries in shared memory, and fetches nothing ahead.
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

static const float SLACK = 5.5;  // Weights then stay under 256.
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
#define BIASES_AHEAD (!LEAN && !CLEARS)  // A mask that most steps do without is not worth the registers.

#include "attention_layout.slang"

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
Tile plain_scores(Tile products)
{
    for (int n = 0; n < Tile.GetLength(); n++)
        products[n] = plain_score(products[n]);
    return products;
}

[ForceInline]
bool outgrows(Tile scores[BANDS], Tile peaks[BANDS])
{
    var found = false;
    [unroll]
    for (int b = 0; b < BANDS; b++)
        for (int n = 0; n < Tile.GetLength(); n++)
            found = or(found, math::exact_sub(scores[b][n], peaks[b][n]) > SLACK / SCALE);
    return found;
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
    for (int b = 0; b < (BIASES_AHEAD ? BANDS : 0); b++)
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

        if (reach.is_clear(start))
        {
            [unroll]
            for (int n = 0; n < BANDS * KEY_TILES; n++)
                scores[n / KEY_TILES][n % KEY_TILES] = plain_scores(scores[n / KEY_TILES][n % KEY_TILES]);
        }
        else
        {
            layout.recall();
            [unroll]
            for (int b = 0; b < BANDS; b++)
            {
                let i = place.first_row + row + b * M;
                let j = start + offset;
                [unroll]
                for (int t = 0; t < KEY_TILES; t++)
                {
                    let bias = BIASES_AHEAD ? biases[b][t] : layout.biases(batch, i, j + t * N);
                    scores[b][t] = layout.scores(batch, i, j + t * N, scores[b][t], bias);
                }
                if (BIASES_AHEAD && BIASED && more)
                    [unroll]
                    for (int t = 0; t < KEY_TILES; t++)
                        biases[b][t] = layout.biases(batch, i, next + offset + t * N);
                if (RAGGED && start + STEP > KEYS)
                    [unroll]
                    for (int t = 0; t < KEY_TILES; t++)
                        scores[b][t] = layout.splice(scores[b][t], KEYS - j - t * N, Tile(-math::infinity()));
            }
        }

        Tile highest[BANDS];
        [unroll]
        for (int b = 0; b < BANDS; b++)
        {
            highest[b] = scores[b][0];
            [unroll]
            for (int t = 1; t < KEY_TILES; t++)
                highest[b] = larger_of(highest[b], scores[b][t]);
        }
#if VOTES
        // It never goes round twice. Around a plain branch, NVIDIA's driver would copy all the results.
        while (WaveActiveAnyTrue(outgrows(highest, peaks)))
#endif
        {
            [unroll]
            for (int b = 0; b < BANDS; b++)
            {
                // The outer maximum ends the loop, whatever a device makes of a NaN in the row.
                let higher = larger_of(layout.row_peaks(larger_of(highest[b], peaks[b])), highest[b]);
                let shrink = weigh(peaks[b], higher);
                peaks[b] = higher;
                sums[b] = sums[b] * shrink;
                [unroll]
                for (int e = 0; e < OWN_TILES; e++)
                    results[b][e] = results[b][e] * shrink;
            }
        }

        Left weights[BANDS][KEY_TILES];
        [unroll]
        for (int t = 0; t < KEY_TILES; t++)
            [unroll]
            for (int b = 0; b < BANDS; b++)
            {
                let weight = weigh(scores[b][t], peaks[b]);
                weights[b][t] = layout.operand(weight);
                sums[b] = sums[b] + weight;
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
