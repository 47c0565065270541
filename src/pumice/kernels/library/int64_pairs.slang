// 64-bit integers as two words, for a device that has none. Arithmetic wraps, and division truncates.
module int64_pairs;

public struct i64
{
    public uint low;
    public int high;

    public __init(uint low, int high) { this.low = low; this.high = high; }
    public __init(int x) { low = uint(x); high = x >> 31; }
    public __init(uint x) { low = x; high = 0; }
    public __init(float x) { this = truncated(x); }
    public __init(double x) { this = truncated(x); }
}

public i64 from_words(uint low, uint high) { return i64(low, int(high)); }

public i64 select(bool condition, i64 a, i64 b)
{
    return i64(select(condition, a.low, b.low), select(condition, a.high, b.high));
}

public bool operator==(i64 a, i64 b) { return and(a.low == b.low, a.high == b.high); }
public bool operator!=(i64 a, i64 b) { return !(a == b); }
public bool operator<(i64 a, i64 b) { return select(a.high == b.high, a.low < b.low, a.high < b.high); }
public bool operator<=(i64 a, i64 b) { return !(b < a); }

public i64 operator&(i64 a, i64 b) { return i64(a.low & b.low, a.high & b.high); }
public i64 operator|(i64 a, i64 b) { return i64(a.low | b.low, a.high | b.high); }
public i64 operator^(i64 a, i64 b) { return i64(a.low ^ b.low, a.high ^ b.high); }
public __prefix i64 operator~(i64 a) { return i64(~a.low, ~a.high); }

public i64 operator+(i64 a, i64 b)
{
    uint low = a.low + b.low;
    return i64(low, a.high + b.high + int(low < a.low));
}

public i64 operator-(i64 a, i64 b) { return i64(a.low - b.low, a.high - b.high - int(a.low < b.low)); }
public __prefix i64 operator-(i64 a) { return i64(0) - a; }

public i64 operator*(i64 a, i64 b)
{
    // The upper word of low * low, from 16-bit halves.
    uint a0 = a.low & 65535, a1 = a.low >> 16, b0 = b.low & 65535, b1 = b.low >> 16;
    uint middle = a1 * b0 + (a0 * b0 >> 16);
    uint carry = a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 65535) >> 16);
    return i64(a.low * b.low, int(carry) + a.high * int(b.low) + int(a.low) * b.high);
}

// Shifting a word by 32 is undefined, so the bits that cross between words go in two steps.
public i64 operator<<(i64 a, i64 count)
{
    uint n = count.low & 31;
    i64 near = i64(a.low << n, a.high << n | int(a.low >> 1 >> 31 - n));
    return select((count.low & 32) == 0, near, i64(0u, int(near.low)));
}

public i64 operator>>(i64 a, i64 count)
{
    uint n = count.low & 31;
    i64 near = i64(a.low >> n | uint(a.high) << 1 << 31 - n, a.high >> n);
    return select((count.low & 32) == 0, near, i64(near.high));
}

public i64 operator>>(i64 a, int count) { return a >> i64(count); }

public i64 abs(i64 a) { return select(a.high < 0, -a, a); }
public i64 min(i64 a, i64 b) { return select(b < a, b, a); }
public i64 max(i64 a, i64 b) { return select(a < b, b, a); }

bool below_unsigned(i64 a, i64 b) { return select(a.high == b.high, a.low < b.low, uint(a.high) < uint(b.high)); }

public i64 operator/(i64 a, i64 b)
{
    i64 size = abs(a), divisor = abs(b), rest = i64(0);
    if ((size.high | divisor.high) == 0)
        size = i64(size.low / max(divisor.low, 1u));
    else
        for (int bit = 0; bit < 64; bit++)
        {
            // The dividend leaves at the top as the quotient comes in at the bottom.
            rest = rest + rest + i64(uint(size.high) >> 31);
            bool fits = !below_unsigned(rest, divisor);
            rest = select(fits, rest - divisor, rest);
            size = size + size + i64(int(fits));
        }
    return select((a.high ^ b.high) < 0, -size, size);
}

public i64 quotient(i64 a, i64 b) { return a / b; }

i64 truncated(float x)
{
    uint high = uint(abs(x) * (1.0f / 4294967296.0f));
    i64 size = i64(uint(abs(x) - float(high) * 4294967296.0f), int(high));
    return select(x < 0, -size, size);
}

i64 truncated(double x)
{
    uint high = uint(abs(x) * (1.0l / 4294967296.0l));
    i64 size = i64(uint(abs(x) - double(high) * 4294967296.0l), int(high));
    return select(x < 0, -size, size);
}

public extension int { public __init(i64 a) { this = int(a.low); } }
public extension uint { public __init(i64 a) { this = a.low; } }
public extension double { public __init(i64 a) { this = double(a.high) * 4294967296.0l + double(a.low); } }

public extension float
{
    public __init(i64 a)
    {
        // The top 32 bits, with the lowest set if any below them is, round as the whole would.
        i64 size = abs(a);
        uint n = size.high == 0 ? 0 : firstbithigh(uint(size.high)) + 1;
        uint top = n == 32 ? uint(size.high) : (size >> int(n)).low;
        top |= uint(n != 0 && size.low << 32 - n != 0);
        float rounded = float(top) * asfloat(127 + n << 23);
        this = select(a.high < 0, -rounded, rounded);
    }
}
