// The worker of chained.slang for any device: a thread with four keys of each step, in THREAD_ROWS rows.

static const int LANES = STEP / 4;  // Threads that have the same rows.
static const int THREAD_ROWS = ROWS * LANES / INVOCATIONS;
static const int QUADS = WIDTH / 4 / LANES;  // Of a row's results, in one thread.

int weight_slot(int row) { return SCRATCH_AT + row * (LANES + 1); }

float add_dot(float4 a, float4 b, float sum) { return mad(a.w, b.w, mad(a.z, b.z, mad(a.y, b.y, mad(a.x, b.x, sum)))); }

struct Worker
{
    int team, lane;
    float4 scores[PRODUCTS][THREAD_ROWS];
    float4 results[THREAD_ROWS][QUADS];

    __init(uint thread)
    {
        team = int(thread / LANES);
        lane = int(thread % LANES);
        [ForceUnroll] for (int r = 0; r < THREAD_ROWS; r++)
            [ForceUnroll] for (int q = 0; q < QUADS; q++) results[r][q] = float4(0.0);
    }

    int row(int r) { return r * (INVOCATIONS / LANES) + team; }

    [ForceInline] [mutating] void clear_scores()
    {
        [ForceUnroll] for (int p = 0; p < PRODUCTS; p++)
            [ForceUnroll] for (int r = 0; r < THREAD_ROWS; r++) scores[p][r] = float4(0.0);
    }

    [ForceInline] [mutating] void add_to_scores()
    {
        [loop] for (int v = 0; v < VECTORS; v++) {
            [ForceUnroll] for (int p = 0; p < PRODUCTS; p++) {
                float4 keys[4];
                [ForceUnroll] for (int n = 0; n < 4; n++) keys[n] = asfloat(shared[key_slot(p, 4 * lane + n) + v]);
                [ForceUnroll] for (int r = 0; r < THREAD_ROWS; r++) {
                    let own = asfloat(shared[query_slot(p, row(r)) + v]);
                    [ForceUnroll] for (int n = 0; n < 4; n++) scores[p][r][n] = add_dot(own, keys[n], scores[p][r][n]);
                }
            }
        }
    }

    [ForceInline] [mutating] void add_weighted_values(Tile tile, int start)
    {
        [ForceUnroll] for (int r = 0; r < THREAD_ROWS; r++) {
            float4 s = scores[0][r], t = scores[PRODUCTS - 1][r];
            let made = weights(tile.batch, tile.top + row(r), start / 4 + lane, s.x, s.y, s.z, s.w, t.x, t.y, t.z, t.w);
            shared[weight_slot(row(r)) + lane] = asuint(made);
        }
        GroupMemoryBarrierWithGroupSync();
        [loop] for (int four = 0; four < LANES; four++) {
            float4 own[THREAD_ROWS];
            [ForceUnroll] for (int r = 0; r < THREAD_ROWS; r++) own[r] = asfloat(shared[weight_slot(row(r)) + four]);
            [ForceUnroll] for (int n = 0; n < 4; n++) {
                [ForceUnroll] for (int q = 0; q < QUADS; q++) {
                    let values = asfloat(shared[value_slot(4 * four + n) + q * LANES + lane]);
                    [ForceUnroll] for (int r = 0; r < THREAD_ROWS; r++)
                        results[r][q] = mad(float4(own[r][n]), values, results[r][q]);
                }
            }
        }
    }

    [ForceInline] void store(Tile tile)
    {
        [ForceUnroll] for (int r = 0; r < THREAD_ROWS; r++) {
            [ForceUnroll] for (int q = 0; q < QUADS; q++) {
                let x = results[r][q];
                store_results(tile.batch, tile.top + row(r), tile.left / 4 + q * LANES + lane, x.x, x.y, x.z, x.w);
            }
        }
    }
};
