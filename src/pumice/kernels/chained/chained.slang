// A product whose left operand, the weights, is made from one or two other products and never reaches memory.
//
// A workgroup has ROWS x WIDTH results, and goes through the keys STEP at a time. It multiplies queries by those keys,
// CHUNK of their depth at a time, turns the scores into weights, and multiplies those by the keys' values. Every sum
// has one owner and a fixed order.
//
// The generator supplies, for vectors of 4 floats or 8 halves, which are zero past any edge:
//   fetch_X(batch, row, vector)                  starts the loads of X: query, second_query, key, second_key or value
//   X(fetched, batch, row, vector)               waits for them
//   weights(batch, row, vector, each score, each second score)
// and
//   reach(row)                                   the first key that has any weight, and one past the last
//   store_results(batch, row, quad, four sums)

groupshared uint4 shared[SHARED_UNITS];

// A spare unit in each row spreads a tile over the banks.
static const int VECTORS = CHUNK / VECTOR;
static const int STRIDE = VECTORS + 1;
static const int VALUE_STRIDE = WIDTH / VECTOR + 1;
static const int PAIR = (ROWS + STEP) * STRIDE + STEP / 4;
static const int VALUES_AT = PRODUCTS * PAIR;
static const int SCRATCH_AT = VALUES_AT + (REUSES_KEYS ? 0 : STEP * VALUE_STRIDE);

int query_slot(int product, int row) { return product * PAIR + row * STRIDE; }

// For threads that have four keys each, every fourth is a unit further on, so that they read different banks.
int key_slot(int product, int key) { return query_slot(product, ROWS + key) + (MATRIX_UNITS != 0 ? 0 : int(uint(key) / 4)); }
int value_slot(int key) { return REUSES_KEYS ? key_slot(0, key) : VALUES_AT + key * VALUE_STRIDE; }

struct Tile
{
    int batch, top, left;

    __init(uint group)
    {
        left = int(group % TILES_ACROSS) * WIDTH;
        top = int(group / TILES_ACROSS % TILES_DOWN) * ROWS;
        batch = int(group / TILES_ACROSS / TILES_DOWN);
    }
};

#if MATRIX_UNITS
#include "chained_matrix.slang"
#else
#include "chained_scalar.slang"
#endif

// A thread's vector of COUNT rows, in one round of copying them to shared memory.
struct Item<let COUNT : int, let LENGTH : int>
{
    static const int ROUNDS = (COUNT * LENGTH + INVOCATIONS - 1) / INVOCATIONS;
    int row, vector;
    bool exists;

    __init(uint thread, uint round)
    {
        uint item = round * INVOCATIONS + thread;
        exists = or((round + 1) * INVOCATIONS <= COUNT * LENGTH, item < COUNT * LENGTH);
        row = int(select(exists, item / LENGTH, 0u));
        vector = int(item % LENGTH);
    }
};
typealias QueryItem = Item<ROWS, VECTORS>;
typealias KeyItem = Item<STEP, VECTORS>;
typealias ValueItem = Item<STEP, WIDTH / VECTOR>;

[ForceInline] void share_queries(Tile tile, int chunk, int thread)
{
    Fetched_query first[QueryItem.ROUNDS];
    Fetched_second_query second[QueryItem.ROUNDS];
    [ForceUnroll] for (int round = 0; round < QueryItem.ROUNDS; round++) {
        let at = QueryItem(thread, round);
        first[round] = fetch_query(tile.batch, tile.top + at.row, chunk * VECTORS + at.vector);
        second[round] = fetch_second_query(tile.batch, tile.top + at.row, chunk * VECTORS + at.vector);
    }
    [ForceUnroll] for (int round = 0; round < QueryItem.ROUNDS; round++) {
        let at = QueryItem(thread, round);
        int row = tile.top + at.row, vector = chunk * VECTORS + at.vector;
        if (!at.exists) continue;
        shared[query_slot(0, at.row) + at.vector] = asuint(query(first[round], tile.batch, row, vector));
        if (PRODUCTS == 2)
            shared[query_slot(1, at.row) + at.vector] = asuint(second_query(second[round], tile.batch, row, vector));
    }
}

// A chunk of a step's keys on its way to shared memory. The values come with the first.
struct Keys
{
    Fetched_key first[KeyItem.ROUNDS];
    Fetched_second_key second[KeyItem.ROUNDS];
    Fetched_value values[ValueItem.ROUNDS];

    [ForceInline] [mutating] void fetch(Tile tile, int start, int chunk, int thread)
    {
        [ForceUnroll] for (int round = 0; round < KeyItem.ROUNDS; round++) {
            let at = KeyItem(thread, round);
            first[round] = fetch_key(tile.batch, start + at.row, chunk * VECTORS + at.vector);
            second[round] = fetch_second_key(tile.batch, start + at.row, chunk * VECTORS + at.vector);
        }
        if (REUSES_KEYS || chunk > 0) return;
        [ForceUnroll] for (int round = 0; round < ValueItem.ROUNDS; round++) {
            let at = ValueItem(thread, round);
            values[round] = fetch_value(tile.batch, start + at.row, tile.left / VECTOR + at.vector);
        }
    }

    [ForceInline] void share(Tile tile, int start, int chunk, int thread)
    {
        [ForceUnroll] for (int round = 0; round < KeyItem.ROUNDS; round++) {
            let at = KeyItem(thread, round);
            int row = start + at.row, vector = chunk * VECTORS + at.vector;
            if (!at.exists) continue;
            shared[key_slot(0, at.row) + at.vector] = asuint(key(first[round], tile.batch, row, vector));
            if (PRODUCTS == 2)
                shared[key_slot(1, at.row) + at.vector] = asuint(second_key(second[round], tile.batch, row, vector));
        }
        if (REUSES_KEYS || chunk > 0) return;
        [ForceUnroll] for (int round = 0; round < ValueItem.ROUNDS; round++) {
            let at = ValueItem(thread, round);
            int row = start + at.row, vector = tile.left / VECTOR + at.vector;
            if (at.exists) shared[value_slot(at.row) + at.vector] = asuint(value(values[round], tile.batch, row, vector));
        }
    }
};

[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]
void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)
{
    if (group_index(id) >= GROUPS) return;
    let tile = Tile(group_index(id));
    int thread = int(local.x);
    int first = int(uint(reach(tile.top).x) / STEP * STEP), end = reach(tile.top + ROWS - 1).y;

    Keys keys;
    if (AHEAD && first < end) keys.fetch(tile, first, 0, thread);
    var worker = Worker(thread);
    [loop] for (int start = first; start < end; start += STEP) {
        worker.clear_scores();
        [loop] for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (!AHEAD) keys.fetch(tile, start, chunk, thread);
            GroupMemoryBarrierWithGroupSync();
            if (CHUNKS > 1 || start == first) share_queries(tile, chunk, thread);
            keys.share(tile, start, chunk, thread);
            GroupMemoryBarrierWithGroupSync();
            int next_chunk = chunk + 1 < CHUNKS ? chunk + 1 : 0, next = next_chunk == 0 ? start + STEP : start;
            if (AHEAD && next < end) keys.fetch(tile, next, next_chunk, thread);
            worker.add_to_scores();
        }
        worker.add_weighted_values(tile, start);
    }
    worker.store(tile);
    report_overflows();
}
