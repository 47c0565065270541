// The worker of chained.slang for matrix units: a subgroup with M rows, and one of SPLITS shares of each step.
//
// Scores become weights K keys at a time, in the subgroup's own part of shared memory. A thread finds eight neighbours
// of a row there, whichever way the device spreads a fragment over threads.

using namespace linalg;

#ifdef BFLOAT16
typealias Element = BFloat16;
#else
typealias Element = half;
#endif

typealias Left = CoopMat<Element, MemoryScope.Subgroup, M, K, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<Element, MemoryScope.Subgroup, K, N, CoopMatMatrixUse.MatrixB>;
typealias Sum = CoopMat<float, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixAccumulator>;
static const let BY_ROWS = CoopMatMatrixLayout.RowMajor;
static const let BY_COLUMNS = CoopMatMatrixLayout.ColumnMajor;

static const int KEYS = STEP / SPLITS;
static const int KEY_TILES = KEYS / N;
static const int SCORE_STRIDE = K / 4 + 1;
static const int WEIGHT_STRIDE = K / 8 + 1;

// Mesa's compiler for Intel crashes on a matrix that shares a structure with other members.
static Sum scores[PRODUCTS * KEY_TILES];
static Sum results[WIDTH / N];

struct Worker
{
    int top, split, lane;

    __init(uint thread)
    {
        top = int(thread / SUBGROUP / SPLITS) * M;
        split = int(thread / SUBGROUP % SPLITS);
        lane = int(thread % SUBGROUP);
        [ForceUnroll] for (int e = 0; e < WIDTH / N; e++) results[e] = Sum(0.0);
    }

    int scratch(int of_split) { return SCRATCH_AT + (top * SPLITS + of_split * M) * (PRODUCTS * SCORE_STRIDE + WEIGHT_STRIDE); }
    int score_slot(int product, int row) { return scratch(split) + (product * M + row) * SCORE_STRIDE; }
    int weight_slot(int row) { return score_slot(PRODUCTS, 0) + row * WEIGHT_STRIDE; }

    [ForceInline] void clear_scores()
    {
        [ForceUnroll] for (int t = 0; t < PRODUCTS * KEY_TILES; t++) scores[t] = Sum(0.0);
    }

    [ForceInline] void add_to_scores()
    {
        [unroll] for (int v = 0; v < VECTORS; v += K / 8) {
            [ForceUnroll] for (int p = 0; p < PRODUCTS; p++) {
                let queries = Left.Load<BY_ROWS>(shared, query_slot(p, top) + v, STRIDE);
                [ForceUnroll] for (int t = 0; t < KEY_TILES; t++) {
                    let keys = Right.Load<BY_COLUMNS>(shared, key_slot(p, split * KEYS + t * N) + v, STRIDE);
                    scores[p * KEY_TILES + t] = coopMatMulAdd<float, false>(queries, keys, scores[p * KEY_TILES + t]);
                }
            }
        }
    }

    [ForceInline] void weigh(Tile tile, int start)
    {
        [unroll] for (int round = 0; round < M * K / 8; round += SUBGROUP) {
            uint item = round + lane;
            int row = int(item / (K / 8)), vector = int(item % (K / 8));
            if (item < M * K / 8) {
                int first = score_slot(0, row) + 2 * vector, second = score_slot(PRODUCTS - 1, row) + 2 * vector;
                float4 a = asfloat(shared[first]), b = asfloat(shared[first + 1]);
                float4 c = asfloat(shared[second]), d = asfloat(shared[second + 1]);
                shared[weight_slot(row) + vector] = weights(
                    tile.batch, tile.top + top + row, start / 8 + vector,
                    a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y, c.z, c.w, d.x, d.y, d.z, d.w);
            }
        }
    }

    // Each of the two barriers also parts one use of the scores' or the weights' memory from the next.
    [ForceInline] void add_weighted_values(Tile tile, int start)
    {
        [ForceUnroll] for (int key = 0; key < KEYS; key += K) {
            [ForceUnroll] for (int p = 0; p < PRODUCTS; p++)
                [ForceUnroll] for (int t = 0; t < K / N; t++)
                    scores[p * KEY_TILES + key / N + t].Store<BY_ROWS>(shared, score_slot(p, 0) + t * N / 4, SCORE_STRIDE);
            GroupMemoryBarrierWithWaveSync();
            weigh(tile, start + split * KEYS + key);
            GroupMemoryBarrierWithWaveSync();
            let own = Left.Load<BY_ROWS>(shared, weight_slot(0), WEIGHT_STRIDE);
            [ForceUnroll] for (int e = 0; e < WIDTH / N; e++) {
                let values = Right.Load<BY_ROWS>(shared, value_slot(split * KEYS + key) + e * N / 8, VALUE_STRIDE);
                results[e] = coopMatMulAdd<float, false>(own, values, results[e]);
            }
        }
    }

    [ForceInline] void wait_for_splits()
    {
        if (SPLITS == 1) GroupMemoryBarrierWithWaveSync();
        else GroupMemoryBarrierWithGroupSync();
    }

    [ForceInline] void store(Tile tile)
    {
        [ForceUnroll] for (int e = 0; e < WIDTH / N; e++) {
            wait_for_splits();
            results[e].Store<BY_ROWS>(shared, score_slot(0, 0), SCORE_STRIDE);
            wait_for_splits();
            [loop] for (uint item = split * SUBGROUP + lane; item < M * N / 4; item += SPLITS * SUBGROUP) {
                int row = int(item / (N / 4)), quad = int(item % (N / 4));
                var x = asfloat(shared[scratch(0) + row * SCORE_STRIDE + quad]);
                [ForceUnroll] for (int s = 1; s < SPLITS; s++) x += asfloat(shared[scratch(s) + row * SCORE_STRIDE + quad]);
                store_results(tile.batch, tile.top + top + row, (tile.left + e * N) / 4 + quad, x.x, x.y, x.z, x.w);
            }
        }
    }
};
