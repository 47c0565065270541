// Functions of 32-bit words. Kernels reach them through math.slang.

namespace math
{

uint mul_high(uint a, uint b)
{
    return spirv_asm
    {
        %Pair = OpTypeStruct $$uint $$uint;
        %product:%Pair = OpUMulExtended $a $b;
        result:$$uint = OpCompositeExtract %product 1
    };
}

// The word that starts `offset` bits into the pair.
uint funnel(uint high, uint low, uint offset) { return high << offset | low >> 1 >> (31 - offset); }

// The first word of Philox 4x32-10 (Salmon and others, 2011).
uint philox(uint c0, uint c1, uint c2, uint c3, uint key0, uint key1)
{
    var c = uint4(c0, c1, c2, c3);
    var key = uint2(key0, key1);
    [ForceUnroll]
    for (int i = 0; i < 10; i++)
    {
        let even = 0xd2511f53u;
        let odd = 0xcd9e8d57u;
        c = uint4(mul_high(odd, c.z) ^ c.y ^ key.x, odd * c.z, mul_high(even, c.x) ^ c.w ^ key.y, even * c.x);
        key += uint2(0x9e3779b9u, 0xbb67ae85u);
    }
    return c.x;
}

}
