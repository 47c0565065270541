// For attention_matrix.slang, the three things that need to know how a tile is spread over threads: an element's
// position, a reduction along rows, and turning scores into an operand. NV matrix 2 does them IN_REGISTERS, and without
// it they go through shared memory.

float larger(float a, float b) { return max(a, b); }
float added(float a, float b) { return a + b; }
int key_tile(int first_key) { return int(uint(first_key) / N); }

#if IN_REGISTERS

// Slang's MapElement gives invalid SPIR-V for a closure over two matrices, so what is needed goes as operands.
typealias Elementwise = functype(uint, uint, float, float, int, int, int) -> float;

[ForceInline]
Tile each(Elementwise function, Tile a, Tile b, int x, int y, int z)
{
    return spirv_asm
    {
        OpCapability CooperativeMatrixPerElementOperationsNV;
        OpExtension "SPV_NV_cooperative_matrix2";
        result:$$Tile = OpCooperativeMatrixPerElementOpNV $a $function $b $x $y $z
    };
}

float splice_at(uint r, uint c, float a, float b, int columns, int y, int z) { return select(int(c) < columns, a, b); }

float bias_at(uint r, uint c, float a, float b, int batch, int i, int j)
{
    return load_bias(batch, i + int(r), key_tile(j), int(c));
}

float score_at(uint r, uint c, float product, float bias, int batch, int i, int j)
{
    return score(batch, i + int(r), key_tile(j), int(c), product, bias);
}

struct Layout
{
    __init(int thread) {}
    void recall() {}

    [ForceInline] Tile biases(int batch, int i, int j) { return each(bias_at, Tile(0.0), Tile(0.0), batch, i, j); }
    [ForceInline] Tile scores(int batch, int i, int j, Tile x, Tile biases) { return each(score_at, x, biases, batch, i, j); }
    [ForceInline] Tile splice(Tile left, int columns, Tile right) { return each(splice_at, left, right, columns, 0, 0); }
    [ForceInline] Tile row_peaks(Tile x) { return x.ReduceRow<N>(larger); }
    [ForceInline] Tile row_sums(Tile x) { return x.ReduceRow<N>(added); }
    [ForceInline] Left operand(Tile x) { return Left(x); }
};

#else

static const int SPARE_AT = SUBGROUPS * M * SCRATCH_STRIDE;  // A LEAN kernel keeps the positions there.
groupshared uint4 scratch[SPARE_AT + (LEAN ? M * SCRATCH_STRIDE : 0)];

// Four weights as bfloat16. One that is NaN is also in its row's sum, so nothing is lost if it comes out as zero.
uint2 rounded_pairs(uint4 floats)
{
    let bits = floats + 0x7fff + (floats >> 16 & 1);
    return bits.xz >> 16 | bits.yw & 0xffff0000;
}

// Each element holds its own row * N + column. As a member of Layout, it would crash Mesa's compiler for Intel.
static Tile positions;

struct Layout
{
    int base;  // Of this subgroup's scratch.
    int lane;

    __init(int thread)
    {
        base = int(uint(thread) / SUBGROUP) * M * SCRATCH_STRIDE;
        lane = int(uint(thread) % SUBGROUP);
        let at = LEAN ? SPARE_AT : base;
        for (uint item = LEAN ? thread : lane; item < M * FLOATS; item += LEAN ? INVOCATIONS : SUBGROUP)
            scratch[at + item / FLOATS * SCRATCH_STRIDE + item % FLOATS] = asuint(float4(4 * item + uint4(0, 1, 2, 3)));
        GroupMemoryBarrierWithWaveSync();
        if (!LEAN)
            positions = Tile.Load<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
    }

    // Read afresh in each step, neither they nor what follows from them stay in registers.
    [ForceInline]
    void recall()
    {
        if (LEAN)
            positions = Tile.Load<BY_ROWS>(scratch, SPARE_AT, SCRATCH_STRIDE);
    }

    [ForceInline] int row(int n) { return int(uint(positions[n]) / N); }
    [ForceInline] int column(int n) { return int(uint(positions[n]) % N); }

    [ForceInline]
    Tile biases(int batch, int i, int j)
    {
        var result = Tile(0.0);
        for (int n = 0; n < Tile.GetLength(); n++)
            result[n] = load_bias(batch, i + row(n), key_tile(j), column(n));
        return result;
    }

    [ForceInline]
    Tile scores(int batch, int i, int j, Tile products, Tile biases)
    {
        for (int n = 0; n < Tile.GetLength(); n++)
            products[n] = score(batch, i + row(n), key_tile(j), column(n), products[n], biases[n]);
        return products;
    }

    [ForceInline]
    Tile splice(Tile left, int columns, Tile right)
    {
        for (int n = 0; n < Tile.GetLength(); n++)
            left[n] = select(column(n) < columns, left[n], right[n]);
        return left;
    }

    [ForceInline]
    Tile along_rows<let PEAKS : bool>(Tile x)
    {
        GroupMemoryBarrierWithWaveSync();
        x.Store<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
        GroupMemoryBarrierWithWaveSync();
        for (int r = lane; r < M; r += SUBGROUP)
        {
            let first = base + r * SCRATCH_STRIDE;
            var all = asfloat(scratch[first]);
            [unroll]
            for (int v = 1; v < FLOATS; v++)
                all = PEAKS ? max(all, asfloat(scratch[first + v])) : all + asfloat(scratch[first + v]);
            let one = PEAKS ? max(max(all.x, all.y), max(all.z, all.w)) : all.x + all.y + (all.z + all.w);
            [unroll]
            for (int v = 0; v < FLOATS; v++)
                scratch[first + v] = asuint(one);
        }
        GroupMemoryBarrierWithWaveSync();
        return Tile.Load<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
    }

    [ForceInline] Tile row_peaks(Tile x) { return along_rows<true>(x); }
    [ForceInline] Tile row_sums(Tile x) { return along_rows<false>(x); }

    [ForceInline]
    Left operand(Tile x)
    {
        GroupMemoryBarrierWithWaveSync();
#ifdef BFLOAT16
        // Few devices have accumulators of this type, so each row is rounded where it lies.
        x.Store<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
        GroupMemoryBarrierWithWaveSync();
        for (int r = lane; r < M; r += SUBGROUP)
        {
            let first = base + r * SCRATCH_STRIDE;
            [unroll]
            for (int v = 0; v < HALVES; v++)
                scratch[first + v] = uint4(rounded_pairs(scratch[first + 2 * v]), rounded_pairs(scratch[first + 2 * v + 1]));
        }
#else
        CoopMat<half, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixAccumulator>(x)
            .Store<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
#endif
        GroupMemoryBarrierWithWaveSync();
        return Left.Load<BY_ROWS>(scratch, base, SCRATCH_STRIDE);
    }
};

#endif
