// Attention in registers, for any device.
//
// A team of LANES threads holds TEAM_ROWS queries and their results, each thread a slice of the head, so every key
// and value that a thread reads serves TEAM_ROWS rows. Scores never touch memory: the team adds its slices with
// shuffles, which leave each row's score with one lane. A lane's r-th row is the team's row r ^ lane, and so the same
// shuffles do for every lane. Without shuffles a team has one row, and adds its slices in shared memory.

#include "attention_softmax.slang"

static const int TEAMS = ROWS / TEAM_ROWS;  // In one split.
static const int KEY_VECTORS = KEY_SLICE * LANES;
static const int VALUE_VECTORS = VALUE_SLICE * LANES;
static const int VALUES_AT = STEP * KEY_VECTORS;

float from_lane(float x, int distance)
{
#if SHUFFLES
    if (distance != 0)
        return WaveShuffle(x, int(WaveGetLaneIndex()) ^ distance);
#endif
    return x;
}

#if LEAN
// A lane's vector of the key or value at `offset` in the step that begins at `start`.
float4 read<Operand : IOperand, let AT : int, let VECTORS : int>(int batch, int start, int offset, int vector)
{
    return STAGED ? asfloat(tile[AT + offset * VECTORS + vector]) : load<Operand>(batch, start + offset, vector);
}
#endif

#if EXCHANGES
groupshared float4 slices[INVOCATIONS];

float4 sum_over_team(float4 own, int thread)
{
    GroupMemoryBarrierWithGroupSync();
    slices[thread] = own;
    GroupMemoryBarrierWithGroupSync();
    var sum = float4(0.0);
    [loop]
    for (int lane = 0; lane < LANES; lane++)
        sum += slices[(thread & -LANES) + lane];
    return sum;
}
#endif

struct Rows
{
    float4 queries[TEAM_ROWS][KEY_SLICE];
    float4 results[TEAM_ROWS][VALUE_SLICE];
    float peak;  // This and the sum are of the lane's first row.
    float sum;

    [mutating] [ForceInline]
    void raise_peak(float higher)
    {
        let shrink = weigh(peak, higher);
        peak = higher;
        sum *= shrink;
        [unroll]
        for (int r = 0; r < TEAM_ROWS; r++)
        {
            let factor = from_lane(shrink, r);
            [unroll]
            for (int v = 0; v < VALUE_SLICE; v++)
                results[r][v] *= factor;
        }
    }

    // The product of the lane's first row with a key, or of their slices if the team EXCHANGES those.
    [ForceInline]
    float product(float4 key[KEY_SLICE])
    {
        float dots[TEAM_ROWS];
        [unroll]
        for (int r = 0; r < TEAM_ROWS; r++)
        {
            dots[r] = 0.0;
            [unroll]
            for (int v = 0; v < KEY_SLICE; v++)
            {
                let q = queries[r][v];
                dots[r] = mad(q.w, key[v].w, mad(q.z, key[v].z, mad(q.y, key[v].y, mad(q.x, key[v].x, dots[r]))));
            }
        }
        [unroll]
        for (int distance = TEAM_ROWS / 2; distance > 0; distance /= 2)
            [unroll]
            for (int r = 0; r < distance; r++)
                dots[r] += from_lane(dots[r + distance], distance);
        [unroll]
        for (int distance = TEAM_ROWS; distance < (EXCHANGES ? 0 : LANES); distance *= 2)
            dots[0] += from_lane(dots[0], distance);
        return dots[0];
    }

#if LEAN
    // Takes in four keys, from `offset` in the step that begins at `start`. Only one is ever in registers, and the
    // scores move along a vector, since an index that varies would put them in memory.
    [mutating] [ForceInline]
    void attend(int batch, int row, int thread, int lane, int start, int offset)
    {
        var scores = float4(0.0);
        [loop]
        for (int c = 0; c < 4; c++)
        {
            float4 key[KEY_SLICE];
            [unroll]
            for (int v = 0; v < KEY_SLICE; v++)
                key[v] = read<Keys, 0, KEY_VECTORS>(batch, start, offset + c, v * LANES + lane);
            scores = float4(scores.yzw, product(key));
        }
#if EXCHANGES
        scores = sum_over_team(scores, thread);
#endif
        [unroll]
        for (int c = 0; c < 4; c++)
        {
            let j = start + offset + c;
            scores[c] = select(j < KEYS, score(batch, row, j, scores[c], load_bias(batch, row, j)), -math::infinity());
        }
        raise_peak(max(max(peak, max(scores.x, scores.y)), max(scores.z, scores.w)));
        [loop]
        for (int c = 0; c < 4; c++)
        {
            let weight = weigh(scores.x, peak);
            sum += weight;
            float weights[TEAM_ROWS];
            [unroll]
            for (int r = 0; r < TEAM_ROWS; r++)
                weights[r] = from_lane(weight, r);
            [unroll]
            for (int v = 0; v < VALUE_SLICE; v++)
            {
                let value = read<Values, VALUES_AT, VALUE_VECTORS>(batch, start, offset + c, v * LANES + lane);
                [unroll]
                for (int r = 0; r < TEAM_ROWS; r++)
                    results[r][v] = mad(float4(weights[r]), value, results[r][v]);
            }
            scores = scores.yzwx;
        }
    }
#else
    // Takes in CHUNK keys, from `offset` in the step that begins at `start`.
    [mutating] [ForceInline]
    void attend(int batch, int row, int thread, int lane, int start, int offset)
    {
        // What comes from far away is all asked for at once.
        Keys.Fetched keys[CHUNK][KEY_SLICE];
        Values.Fetched values[CHUNK][VALUE_SLICE];
        float scores[CHUNK];
        [unroll]
        for (int c = 0; c < CHUNK; c++)
        {
            let j = start + offset + c;
            [unroll]
            for (int v = 0; v < (STAGED ? 0 : KEY_SLICE); v++)
                keys[c][v] = Keys.fetch(batch, j, v * LANES + lane);
            [unroll]
            for (int v = 0; v < (STAGED ? 0 : VALUE_SLICE); v++)
                values[c][v] = Values.fetch(batch, j, v * LANES + lane);
            scores[c] = load_bias(batch, row, j);
        }
        var higher = peak;
        [unroll]
        for (int c = 0; c < CHUNK; c++)
        {
            let j = start + offset + c;
            float4 key[KEY_SLICE];
            [unroll]
            for (int v = 0; v < KEY_SLICE; v++)
            {
                let vector = v * LANES + lane;
                key[v] = asfloat(STAGED ? tile[(offset + c) * KEY_VECTORS + vector] : Keys.bits(keys[c][v], batch, j, vector));
            }
            let logit = score(batch, row, j, product(key), scores[c]);
            scores[c] = select(j < KEYS, logit, -math::infinity());
            higher = max(higher, scores[c]);
        }
        raise_peak(higher);
        [unroll]
        for (int c = 0; c < CHUNK; c++)
        {
            let weight = weigh(scores[c], peak);
            sum += weight;
            float4 value[VALUE_SLICE];
            [unroll]
            for (int v = 0; v < VALUE_SLICE; v++)
            {
                let vector = v * LANES + lane;
                let at = VALUES_AT + (offset + c) * VALUE_VECTORS + vector;
                value[v] = asfloat(STAGED ? tile[at] : Values.bits(values[c][v], batch, start + offset + c, vector));
            }
            [unroll]
            for (int r = 0; r < TEAM_ROWS; r++)
            {
                let theirs = float4(from_lane(weight, r));
                [unroll]
                for (int v = 0; v < VALUE_SLICE; v++)
                    results[r][v] = mad(theirs, value[v], results[r][v]);
            }
        }
    }
#endif

    // Splits in one subgroup become one part without going through memory.
    [mutating] [ForceInline]
    void join_neighbours()
    {
        static const int NEAREST = TEAMS * LANES;
        static const int BEYOND = NEAREST * SPLITS / PARTS;
        if (SPLITS == PARTS)
            return;
        var highest = peak;
        [unroll]
        for (int distance = NEAREST; distance < BEYOND; distance *= 2)
            highest = max(highest, from_lane(highest, distance));
        raise_peak(highest);
        [unroll]
        for (int distance = NEAREST; distance < BEYOND; distance *= 2)
        {
            sum += from_lane(sum, distance);
            [unroll]
            for (int r = 0; r < TEAM_ROWS; r++)
                [unroll]
                for (int v = 0; v < VALUE_SLICE; v++)
                    [unroll]
                    for (int c = 0; c < 4; c++)
                        results[r][v][c] += from_lane(results[r][v][c], distance);
        }
    }
};

[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]
void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)
{
    if (group_index(id) >= GROUPS)
        return;
    let place = place_of(group_index(id));
    let thread = int(local.x);
    let lane = int(local.x % LANES);
    let split = int(local.x / (LANES * TEAMS));
    let row = int(local.x / LANES % TEAMS * TEAM_ROWS + local.x % TEAM_ROWS);

    Staging<Keys, STEP, KEY_VECTORS> keys;
    Staging<Values, STEP, VALUE_VECTORS> values;
    if (STAGED)
    {
        keys.fetch(place.batch, 0, thread);
        values.fetch(place.batch, 0, thread);
    }
    Rows rows = {};
    rows.peak = LOWEST;
    [unroll]
    for (int r = 0; r < TEAM_ROWS; r++)
        [unroll]
        for (int v = 0; v < KEY_SLICE; v++)
            rows.queries[r][v] = load<Queries>(place.batch, place.first_row + (row ^ r), v * LANES + lane);

    // The first step does not wait to learn where the keys end, unless this is one of many parts of a cache.
    let reach = reach_of(place, thread);
    let end = reach.end;
    for (int start = 0; (start == 0 && !OFTEN_IDLE) || start < end; start = reach.after(start))
    {
        if (STAGED)
        {
            keys.publish(place.batch, start, thread, 0, KEY_VECTORS);
            values.publish(place.batch, start, thread, VALUES_AT, VALUE_VECTORS);
            GroupMemoryBarrierWithGroupSync();
            let next = reach.after(start);
            if (next < end)
            {
                keys.fetch(place.batch, next, thread);
                values.fetch(place.batch, next, thread);
            }
        }
        for (int offset = 0; offset < STEP; offset += SPLITS * CHUNK)
            if (offset == 0 || start + offset < end)
                rows.attend(place.batch, place.first_row + row, thread, lane, start, offset + split * CHUNK);
        if (STAGED)
            GroupMemoryBarrierWithGroupSync();
    }

    rows.join_neighbours();
    let part = int(uint(split) / (SPLITS / PARTS));
    let speaks = uint(split) % (SPLITS / PARTS) == 0;
    if (speaks && lane < TEAM_ROWS)
        tile[part_row(part, row) + PASS_VECTORS].xy = asuint(float2(rows.peak, rows.sum));
    [unroll]
    for (int first = 0; first < VALUE_SLICE; first += PASS_VECTORS / LANES)
    {
        if (first > 0)
            GroupMemoryBarrierWithGroupSync();
        if (speaks)
            [unroll]
            for (int r = 0; r < TEAM_ROWS; r++)
                [unroll]
                for (int v = 0; v < PASS_VECTORS / LANES; v++)
                    tile[part_row(part, row ^ r) + v * LANES + lane] = asuint(rows.results[r][first + v]);
        GroupMemoryBarrierWithGroupSync();
        merge_parts(place, thread, first * LANES);
    }
    report_overflows();
}
