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

// Truncates. Vulkan leaves the remainder of a negative number undefined, and a driver may make one of a - a / b * b.
int quotient(int a, int b)
{
    let size = int(uint(abs(a)) / uint(abs(b)));
    return select((a ^ b) < 0, -size, size);
}

// The words that start `offset` bits into each pair.
vector<uint, N> funnel<let N : int>(vector<uint, N> high, vector<uint, N> low, uint offset)
{
    return high << offset | low >> 1 >> (31 - offset);
}

// Before SPIR-V 1.4, each component needs a condition of its own.
uint4 choose(bool condition, uint4 a, uint4 b) { return select(bool4(condition), a, b); }

// Four of eight words, from the one at `offset` modulo 4.
uint4 words_from(uint4 first, uint4 second, uint offset)
{
    let far = (offset & 2) != 0;
    let four = choose(far, uint4(first.zw, second.xy), first);
    return choose((offset & 1) != 0, uint4(four.yzw, select(far, second.z, second.x)), four);
}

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
