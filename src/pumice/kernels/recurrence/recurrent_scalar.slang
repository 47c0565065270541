// The product of recurrent_step.slang in plain arithmetic. SPLITS threads share each sum, four terms at a time, and
// each uses a weight for ROWS sequences.

static const int ROUNDS = (CHUNKS + SPLITS - 1) / SPLITS;

groupshared float4 partial[SPLITS][CELLS];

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

float4 share_of(int split, int row, int lane) { return partial[split][row * LANES + lane]; }
