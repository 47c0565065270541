// The portable worker of matmul.slang: a thread with ROWS x (4 * QUADS) results in registers.
//
// It reads four steps of the depth at once, so tiles lie in shared memory as they do in a tensor. A unit of padding
// after the rows of each thread puts the threads that read together in different banks.

static const int ROWS = TILE_M / DOWN;
static const int QUADS = TILE_N / ACROSS / 4;
static const int UNITS = TILE_K / 4;

int a_slot(int row) { return row * (UNITS + 1); }
int b_slot(int column) { return a_slot(TILE_M) + column * UNITS + (column >> 2); }

void put(int slot, float4 floats) { shared[slot] = asuint(floats); }

void put(int slot, uint4 halves)
{
    // Not f16tof32, which Slang builds from 16-bit types.
    shared[slot] = asuint(float4(unpackHalf2x16ToFloat(halves.x), unpackHalf2x16ToFloat(halves.y)));
    shared[slot + VECTORS] = asuint(float4(unpackHalf2x16ToFloat(halves.z), unpackHalf2x16ToFloat(halves.w)));
}

struct Worker
{
    int down, across, slice;
    float4 sums[ROWS][QUADS];

    __init(uint thread)
    {
        // Four threads cover two rows and two columns, so that neighbours share an address in both operands.
        down = int(thread / (2 * ACROSS) % (DOWN / 2) * 2 + thread % 2);
        across = int(thread / 2 % ACROSS);
        slice = SLICES == 1 ? 0 : int(thread / (DOWN * ACROSS));
        [unroll] for (int i = 0; i < ROWS; i++)
            [unroll] for (int j = 0; j < QUADS; j++) sums[i][j] = 0;
    }

    [ForceInline] [mutating] void multiply(int buffer)
    {
        int a_start = buffer + a_slot(down) + slice, b_start = buffer + b_slot(4 * across) + slice;
        [unroll] for (int unit = 0; unit < UNITS; unit += SLICES) {
            float4 a[ROWS];
            [unroll] for (int i = 0; i < ROWS; i++) a[i] = asfloat(shared[a_start + a_slot(i * DOWN) + unit]);
            [unroll] for (int j = 0; j < QUADS; j++) {
                int at = b_start + j * ACROSS * (4 * UNITS + 1) + unit;
                float4 p = asfloat(shared[at]), q = asfloat(shared[at + UNITS]);
                float4 r = asfloat(shared[at + 2 * UNITS]), s = asfloat(shared[at + 3 * UNITS]);
                [unroll] for (int k = 0; k < 4; k++)
                    [unroll] for (int i = 0; i < ROWS; i++)
                        sums[i][j] = mad(float4(a[i][k]), float4(p[k], q[k], r[k], s[k]), sums[i][j]);
            }
        }
    }

    [ForceInline] void share_results(int pass)
    {
        static const int AT_ONCE = ROWS / PASSES;
        [unroll] for (int i = 0; i < ROWS; i++) {
            int row = (slice * AT_ONCE + i % AT_ONCE) * DOWN + down;
            if (i / AT_ONCE == pass)
                [unroll] for (int j = 0; j < QUADS; j++) shared[row * PITCH + j * ACROSS + across] = asuint(sums[i][j]);
        }
    }
};
