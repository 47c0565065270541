// One step of a wide recurrent layer: the product with the last hidden state, and the cell. Dispatch 0 only puts the
// first state in place, and dispatch FIRST takes the step at time FIRST - 1.
//
// A workgroup has all the gates of LANES units, for ROWS * TEAMS sequences. Each of its sums is worked out in
// SPLITS shares. Every workgroup reads the whole hidden state, so steps write its two copies in turn.

static const int CELLS = LANES * ROWS * TEAMS;
static const int UNIT_TILES = (UNITS + LANES - 1) / LANES;

struct Tile
{
    int direction, first_row, first_unit;

    // Those past the end repeat the last one, and store nothing.
    int sequence(int row) { return direction * BATCH + min(first_row + row, BATCH - 1); }
    int unit(int lane) { return min(first_unit + lane, UNITS - 1); }
    bool has(int row, int lane) { return first_row + row < BATCH && first_unit + lane < UNITS; }
};

#if FRAGMENT_K
#include "recurrent_matrix.slang"
#else
#include "recurrent_scalar.slang"
#endif

[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]
void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)
{
    int group = group_index(id), thread = int(local.x), time = FIRST - 1;
    if (group >= GROUPS) return;
    int row_tiles = (BATCH + ROWS * TEAMS - 1) / (ROWS * TEAMS), rest = group / UNIT_TILES;
    Tile tile = {rest / row_tiles, rest % row_tiles * ROWS * TEAMS, group % UNIT_TILES * LANES};

    // The first CELLS threads each have one unit of one sequence.
    int row = thread / LANES, lane = thread % LANES, sequence = tile.sequence(row), unit = tile.unit(lane);
    bool has_cell = thread < CELLS && tile.has(row, lane);
    if (time < 0)
    {
        if (!has_cell) return;
        float2 state = first_state(sequence, unit);
        carry_state(sequence, 0, unit, state.x, state.y);
        return;
    }

    Fetched_given given = {};
    if (has_cell) given = fetch_given(sequence, time, unit);
    multiply(tile, thread, time & 1);
    GroupMemoryBarrierWithGroupSync();
    if (has_cell)
    {
        float4 sums = share_of(0, row, lane);
        [ForceUnroll] for (int split = 1; split < SPLITS; split++)
            sums += share_of(split, row, lane);
        float2 state = next_state(given, sequence, time, unit, sums.x, sums.y, sums.z, sums.w);
        carry_state(sequence, FIRST & 1, unit, state.x, state.y);
        store_state(sequence, time, unit, state.x, state.y);
    }
    report_overflows();
}
