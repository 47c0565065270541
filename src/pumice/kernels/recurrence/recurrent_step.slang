// One step of a wide recurrent layer: the product with the last hidden state, and the cell. Dispatch 0 only puts the
// first state in place, and dispatch FIRST takes the step at time FIRST - 1.
//
// A workgroup has all the gates of LANES units, for ROWS * TEAMS sequences. SPLITS threads share each product, four
// terms at a time. Every workgroup reads the whole hidden state, so steps write its two copies in turn.

static const int CELLS = LANES * ROWS * TEAMS;
static const int UNIT_TILES = (UNITS + LANES - 1) / LANES;
static const int ROUNDS = (CHUNKS + SPLITS - 1) / SPLITS;

groupshared float4 partial[SPLITS][CELLS];

struct Tile
{
    int direction, first_row, first_unit;

    // Those past the end repeat the last one, and store nothing.
    int sequence(int row) { return direction * BATCH + min(first_row + row, BATCH - 1); }
    int unit(int lane) { return min(first_unit + lane, UNITS - 1); }
    bool has(int row, int lane) { return first_row + row < BATCH && first_unit + lane < UNITS; }
};

void multiply(Tile tile, int thread, int parity)
{
    int lane = thread % LANES, split = thread / LANES % SPLITS, team = thread / (LANES * SPLITS);
    float4 sums[ROWS] = {};
    for (int round = 0; round < ROUNDS; round += AHEAD)
    {
        // All of these loads start before the first is waited for.
        float4 own[AHEAD][GATES];
        [ForceUnroll] for (int ahead = 0; ahead < AHEAD; ahead++)
        {
            int chunk = min((round + ahead) * SPLITS + split, CHUNKS - 1);
            [ForceUnroll] for (int gate = 0; gate < GATES; gate++)
                own[ahead][gate] = weights(tile.direction, tile.unit(lane), chunk, gate);
        }

        [ForceUnroll] for (int ahead = 0; ahead < AHEAD; ahead++)
        {
            int chunk = (round + ahead) * SPLITS + split;
            if (CHUNKS % (SPLITS * AHEAD) == 0 || chunk < CHUNKS)
                [ForceUnroll] for (int row = 0; row < ROWS; row++)
                {
                    float4 hidden = last_hidden(tile.sequence(team * ROWS + row), parity, chunk);
                    [ForceUnroll] for (int gate = 0; gate < GATES; gate++)
                        [ForceUnroll] for (int i = 0; i < 4; i++)
                            sums[row][gate] = mad(own[ahead][gate][i], hidden[i], sums[row][gate]);
                }
        }
    }
    [ForceUnroll] for (int row = 0; row < ROWS; row++)
        partial[split][(team * ROWS + row) * LANES + lane] = sums[row];
}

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
    if (!has_cell) return;

    float4 sums = partial[0][thread];
    [ForceUnroll] for (int split = 1; split < SPLITS; split++)
        sums += partial[split][thread];
    float2 state = next_state(given, sequence, time, unit, sums.x, sums.y, sums.z, sums.w);
    carry_state(sequence, FIRST & 1, unit, state.x, state.y);
    store_state(sequence, time, unit, state.x, state.y);
    report_overflows();
}
