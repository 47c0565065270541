// What both forms of attention share: staging, the running softmax, and the merging of its parts.
//
// A workgroup takes ROWS queries of one head through the keys, STEP at a time. Several splits share each step, and
// each keeps its own peak, sum and weighted values for every row until the end.

// Peaks start here, not at -inf, so that a score of -inf always weighs nothing and never makes a NaN.
static const float LOWEST = -3.402823466e38;

// Keys and values while the loop runs, then the parts of the result.
groupshared uint4 tile[TILE_VECTORS];

// Scores and peaks are yet to be multiplied by SCALE. The difference comes first: a mask of the lowest float would overflow if it were scaled.
// It takes the driver's own exp2, since a longer one can keep loops from being unrolled. Where that turns a NaN into
// infinity, the division by the sum turns it back.
float weigh(float score, float peak) { return exp2(math::exact_sub(score, peak) * (SCALE * math::LOG2_E)); }

// A vector of an operand is fetched, and only later waited for and worked out.
interface IOperand
{
    associatedtype Fetched;
    static Fetched fetch(int batch, int row, int vector);
    static uint4 bits(Fetched fetched, int batch, int row, int vector);
};

#define OPERAND(Name, name)                                                                                \
    struct Name : IOperand                                                                                 \
    {                                                                                                      \
        typealias Fetched = Fetched_##name;                                                                \
        static Fetched fetch(int batch, int row, int v) { return fetch_##name(batch, row, v); }            \
        static uint4 bits(Fetched x, int batch, int row, int v) { return asuint(name(x, batch, row, v)); } \
    };
OPERAND(Queries, query)
OPERAND(Keys, key)
OPERAND(Values, value)

float4 load<Operand : IOperand>(int batch, int row, int vector)
{
    return asfloat(Operand.bits(Operand.fetch(batch, row, vector), batch, row, vector));
}

// COUNT rows on their way to shared memory. Those of one step are fetched while the step before is worked on.
struct Staging<Operand : IOperand, let COUNT : int, let VECTORS : int>
{
    static const int LOADS = (COUNT * VECTORS + INVOCATIONS - 1) / INVOCATIONS;
    Operand.Fetched held[LOADS];

    [mutating] [ForceInline]
    void fetch(int batch, int first, int thread)
    {
        [unroll]
        for (int n = 0; n < LOADS; n++)
        {
            let item = min(uint(n * INVOCATIONS + thread), COUNT * VECTORS - 1);
            held[n] = Operand.fetch(batch, first + int(item / VECTORS), int(item % VECTORS));
        }
    }

    [ForceInline]
    void publish(int batch, int first, int thread, int at, int stride)
    {
        [unroll]
        for (int n = 0; n < LOADS; n++)
        {
            let item = uint(n * INVOCATIONS + thread);
            let row = int(item / VECTORS);
            let vector = int(item % VECTORS);
            if ((n + 1) * INVOCATIONS <= COUNT * VECTORS || item < COUNT * VECTORS)
                tile[at + row * stride + vector] = Operand.bits(held[n], batch, first + row, vector);
        }
    }
};

struct Place
{
    int batch;
    int first_row;
};

// Later rows go first, since under a causal mask they have the most to do. The heads of a SECTION take turns.
Place place_of(uint group)
{
    let blocks = uint(ROW_BLOCKS);
    return { int(group / (SECTION * blocks) * SECTION + group % SECTION), int(blocks - 1 - group / SECTION % blocks) * ROWS };
}

// The keys that any of a workgroup's rows can see, and those that the mask leaves alone in all of them.
struct Reach
{
    int begin, end, clear_begin, clear_end;

    // The first step is asked for before this is known, so it is only the second that skips what is hidden.
    int after(int start) { return BOUNDED ? max(start + STEP, int(uint(begin) / STEP * STEP)) : start + STEP; }
    bool is_clear(int start) { return CLEARS && and(start >= clear_begin, start + STEP <= clear_end); }
};

groupshared int agreed[4];

Reach reach_of(Place place, int thread)
{
    if (!BOUNDED || ROWS == 1)
    {
        let only = visible_keys(place.batch, place.first_row);
        return { only.x, only.y, only.z, only.w };
    }
    if (thread < 4)
        agreed[thread] = select(or(thread == 0, thread == 3), KEYS, 0);
    GroupMemoryBarrierWithGroupSync();
    for (int row = thread; row < ROWS; row += INVOCATIONS)
    {
        let own = visible_keys(place.batch, place.first_row + row);
        InterlockedMin(agreed[0], own.x);
        InterlockedMax(agreed[1], own.y);
        if (CLEARS)
        {
            InterlockedMax(agreed[2], own.z);
            InterlockedMin(agreed[3], own.w);
        }
    }
    GroupMemoryBarrierWithGroupSync();
    return { agreed[0], agreed[1], agreed[2], agreed[3] };
}

// Where a part's row starts in `tile`, which holds PASS_VECTORS vectors of it at a time, then its peak and sum.
int part_row(int part, int row) { return (part * ROWS + row) * PART_STRIDE; }

// Adds up the parts in a fixed order, and stores those columns of the result.
void merge_parts(Place place, int thread, int first_vector)
{
    for (int item = thread; item < ROWS * PASS_VECTORS; item += INVOCATIONS)
    {
        let row = int(uint(item) / PASS_VECTORS);
        let vector = int(uint(item) % PASS_VECTORS);
        var peak = LOWEST;
        [PART_LOOP]
        for (int part = 0; part < PARTS; part++)
            peak = max(peak, asfloat(tile[part_row(part, row) + PASS_VECTORS].x));
        var sum = 0.0;
        var total = float4(0.0);
        [PART_LOOP]
        for (int part = 0; part < PARTS; part++)
        {
            let own = asfloat(tile[part_row(part, row) + PASS_VECTORS].xy);
            let weight = PARTS == 1 ? 1.0 : weigh(own.x, peak);
            sum = mad(own.y, weight, sum);
            total = mad(asfloat(tile[part_row(part, row) + vector]), float4(weight), total);
        }
        let weightless = SAFE || KEYS == 0 ? 0.0 : math::not_a_number();
        let mean = total * select(sum == 0.0, weightless, 1.0 / sum);
        store_result(place.batch, place.first_row + row, first_vector + vector, mean.x, mean.y, mean.z, mean.w, peak * SCALE, sum);
    }
}
