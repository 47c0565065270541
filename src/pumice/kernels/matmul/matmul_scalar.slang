// The portable worker of matmul.slang: a thread with ROWS x (4 * QUADS) results in registers.
//
// It reads four steps of the depth at once, so tiles lie in shared memory as they do in a tensor. A unit of padding
// after the rows of each thread puts the threads that read together in different banks.

static const int ROWS = TILE_M / DOWN;
static const int QUADS = TILE_N / ACROSS / 4;
static const int UNITS = TILE_K / 4;

int a_slot(int row) { return row * (UNITS + 1); }
int b_slot(int column) { return a_slot(TILE_M) + column * UNITS + (column >> 2); }

#if BYTES

void put(int slot, uint4 bytes) { shared[slot] = bytes; }

int add_product(int sum, uint a, uint b)
{
    return sum + spirv_asm
    {
        OpCapability DotProduct;
        OpCapability DotProductInput4x8BitPacked;
        OpExtension "SPV_KHR_integer_dot_product";
        result:$$int = OpSDot $a $b PackedVectorFormat4x8Bit
    };
}

int4 add_products(int4 sums, uint a, uint4 b)
{
    return int4(add_product(sums.x, a, b.x), add_product(sums.y, a, b.y), add_product(sums.z, a, b.z), add_product(sums.w, a, b.w));
}

#else

float add_product(float sum, uint a, uint b) { return mad(asfloat(a), asfloat(b), sum); }
float4 add_products(float4 sums, uint a, uint4 b) { return mad(float4(asfloat(a)), asfloat(b), sums); }

void put(int slot, float4 floats) { shared[slot] = asuint(floats); }

// Not f16tof32, which Slang builds from 16-bit types. Mesa 22 unpacks a constant's second half as zero.
float2 both_halves(uint word) { return float2(unpackHalf2x16ToFloat(word).x, unpackHalf2x16ToFloat(word >> 16).x); }

void put(int slot, uint4 halves)
{
#ifdef BFLOAT16
    let low = halves << 16;
    let high = halves & 0xffff0000;
    shared[slot] = uint4(low.x, high.x, low.y, high.y);
    shared[slot + VECTORS] = uint4(low.z, high.z, low.w, high.w);
#else
    shared[slot] = asuint(float4(both_halves(halves.x), both_halves(halves.y)));
    shared[slot + VECTORS] = asuint(float4(both_halves(halves.z), both_halves(halves.w)));
#endif
}

#endif

// Added to the bits of this, a small integer is a float without the slow conversion instruction.
static const float BIAS = 12582912.0;

struct Worker
{
    int down, across, slice;
    Number4 sums[ROWS][QUADS];

    __init(uint thread)
    {
        // Four threads cover two rows and two columns, so that neighbours share an address in both operands.
        down = int(thread / (2 * ACROSS) % (DOWN / 2) * 2 + thread % 2);
        across = int(thread / 2 % ACROSS);
        slice = SLICES == 1 ? 0 : int(thread / (DOWN * ACROSS));
        [unroll] for (int i = 0; i < ROWS; i++)
            [unroll] for (int j = 0; j < QUADS; j++) sums[i][j] = 0;
    }

    [ForceInline] [mutating] void multiply(int buffer, int batch, int left, int step)
    {
        int a_start = buffer + a_slot(down) + slice, b_start = buffer + b_slot(4 * across) + slice;
        [DEPTH_LOOP] for (int unit = 0; unit < UNITS; unit += SLICES) {
            uint4 a[ROWS];
            [unroll] for (int i = 0; i < ROWS; i++) a[i] = shared[a_start + a_slot(i * DOWN) + unit];
            [unroll] for (int j = 0; j < QUADS; j++) {
                int at = b_start + j * ACROSS * (4 * UNITS + 1) + unit;
#if SCALED
                let factors = scales(batch, min(left / 4 + j * ACROSS + across, (N - 1) / 4), step, unit + slice);
#else
                let factors = float4(1.0);
#endif
                if (LEAN)
                    [unroll] for (int c = 0; c < 4; c++) add_column(j, c, a, shared[at + c * UNITS], factors[c]);
                else
                    add_quad(j, a, shared[at], shared[at + UNITS], shared[at + 2 * UNITS], shared[at + 3 * UNITS], factors);
            }
        }
    }

    [ForceInline] [mutating] void add_quad(int j, uint4 a[ROWS], uint4 p, uint4 q, uint4 r, uint4 s, float4 factors)
    {
#if SCALED
        [unroll] for (int i = 0; i < ROWS; i++) {
            var bits = int4(asint(BIAS));
            [unroll] for (int k = 0; k < 4; k++) bits = add_products(bits, a[i][k], uint4(p[k], q[k], r[k], s[k]));
            sums[i][j] = mad(asfloat(bits) - BIAS, factors, sums[i][j]);
        }
#else
        [unroll] for (int k = 0; k < 4; k++)
            [unroll] for (int i = 0; i < ROWS; i++)
                sums[i][j] = add_products(sums[i][j], a[i][k], uint4(p[k], q[k], r[k], s[k]));
#endif
    }

    // The same sums in the same order, with a quarter of the right operand in registers.
    [ForceInline] [mutating] void add_column(int j, int c, uint4 a[ROWS], uint4 b, float factor)
    {
#if SCALED
        [unroll] for (int i = 0; i < ROWS; i++) {
            var bits = asint(BIAS);
            [unroll] for (int k = 0; k < 4; k++) bits = add_product(bits, a[i][k], b[k]);
            sums[i][j][c] = mad(asfloat(bits) - BIAS, factor, sums[i][j][c]);
        }
#else
        [unroll] for (int k = 0; k < 4; k++)
            [unroll] for (int i = 0; i < ROWS; i++) sums[i][j][c] = add_product(sums[i][j][c], a[i][k], b[k]);
#endif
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
