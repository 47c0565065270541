// The functions of math.slang for doubles, of which Vulkan has only arithmetic, roots and rounding.
//
// These are plain series: float64 is asked for when accuracy matters, not speed. None needs 64-bit integers.

import math_bits;

namespace math
{

static const double DOUBLE_LN2_HIGH = 0.6931471806019545L;
static const double DOUBLE_LN2_LOW = -4.2009150726810846e-11L;
static const double DOUBLE_HALF_PI = 1.5707963267948966L;

uint2 words(double x) { return spirv_asm { result:$$uint2 = OpBitcast $x }; }
double from_words(uint2 bits) { return spirv_asm { result:$$double = OpBitcast $bits }; }
double double_infinity() { return from_words(uint2(0, 0x7ff00000)); }
double double_not_a_number() { return from_words(uint2(0, 0x7ff80000)); }
int exponent_field(double x) { return int(words(x).y >> 20 & 0x7ff); }
bool is_finite(double x) { return exponent_field(x) != 0x7ff; }
bool is_negative(double x) { return words(x).y >= 0x80000000; }
double copysign(double x, double sign) { return from_words(words(abs(x)) | (words(sign) & uint2(0, 0x80000000))); }
double leading_bits(double x) { return from_words(words(x) & uint2(0xf8000000, 0xffffffff)); }

// x 2^n, for |n| up to 2044.
double scaled(double x, int n)
{
    return x * from_words(uint2(0, ((n >> 1) + 1023) << 20)) * from_words(uint2(0, (n - (n >> 1) + 1023) << 20));
}

double mad(double a, double b, double c) { return ::mad(a, b, c); }
double min(double a, double b) { return select(or(a < b, isnan(a)), a, b); }
double max(double a, double b) { return select(or(a > b, isnan(a)), a, b); }
double floor(double x) { return spirv_asm { result:$$double = OpExtInst glsl450 Floor $x }; }
double ceil(double x) { return spirv_asm { result:$$double = OpExtInst glsl450 Ceil $x }; }
double trunc(double x) { return spirv_asm { result:$$double = OpExtInst glsl450 Trunc $x }; }
double round(double x) { return spirv_asm { result:$$double = OpExtInst glsl450 RoundEven $x }; }
double sqrt(double x) { return spirv_asm { result:$$double = OpExtInst glsl450 Sqrt $x }; }
double rsqrt(double x) { return 1.0L / sqrt(x); }
double div(double a, double b) { return a / b; }
double fast_div(double a, double b) { return a / b; }

// Exact: each round takes away the largest b 2^n that fits.
double fmod(double a, double b)
{
    let divisor = abs(b);
    if (!is_finite(a) || !(divisor > 0.0L))
        return double_not_a_number();
    var rest = abs(a);
    while (rest >= divisor)
    {
        let multiple = scaled(divisor, ::max(exponent_field(rest), 1) - ::max(exponent_field(divisor), 1));
        rest -= select(multiple > rest, 0.5L * multiple, multiple);
    }
    return copysign(rest, a);
}

// For |r| <= 0.36.
double expm1_near_zero(double r)
{
    var series = 1.0L;
    for (int k = 14; k > 1; k--)
        series = mad(series, r / double(k), 1.0L);
    return series * r;
}

// exp(high + low)
double exp_of_sum(double high, double low)
{
    let n = round((high + low) * 1.4426950408889634L);
    let y = scaled(1.0L + expm1_near_zero(mad(n, -DOUBLE_LN2_HIGH, high) + mad(n, -DOUBLE_LN2_LOW, low)), int(n));
    return select(high > 800.0L, double_infinity(), select(high < -800.0L, 0.0L, y));
}

double exp(double x) { return exp_of_sum(x, 0.0L); }
double fast_exp(double x) { return exp(x); }
double expm1(double x) { return select(abs(x) < 0.36L, expm1_near_zero(x), exp(x) - 1.0L); }

// The logarithm of a finite positive x, as a leading part of 26 bits and the rest.
double split_log(double x, out double low)
{
    let lift = select(exponent_field(x) == 0, 64, 0);
    let bits = words(scaled(x, lift));
    let exponent = (int(bits.y) - 0x3fe6a09e) >> 20;
    let m = from_words(uint2(bits.x, bits.y - uint(exponent << 20)));
    let e = double(exponent - lift);
    let s = (m - 1.0L) / (m + 1.0L);
    let s_high = leading_bits(s);
    let sum_high = leading_bits(m + 1.0L);
    let s_low = mad(-s_high, m - (sum_high - 1.0L), mad(-s_high, sum_high, m - 1.0L)) / (m + 1.0L);
    var series = 0.0L;
    for (int k = 23; k > 1; k -= 2)
        series = (series + 2.0L / double(k)) * s * s;
    let tail = mad(s, series, mad(e, DOUBLE_LN2_LOW, 2.0L * s_low));
    let high = leading_bits(mad(e, DOUBLE_LN2_HIGH, 2.0L * s_high) + tail);
    low = mad(e, DOUBLE_LN2_HIGH, -high) + 2.0L * s_high + tail;
    return high;
}

double scaled_log(double x, double factor_high, double factor_low)
{
    double low;
    let high = split_log(x, low);
    let y = mad(high, factor_high, mad(high, factor_low, low * (factor_high + factor_low)));
    let limit = select(x == 0.0L, -double_infinity(), select(is_negative(x), double_not_a_number(), x));
    return select(and(x > 0.0L, is_finite(x)), y, limit);
}

double log(double x) { return scaled_log(x, 1.0L, 0.0L); }
double log2(double x) { return scaled_log(x, 1.4426950216293335L, 1.9259629911266175e-08L); }
double log10(double x) { return scaled_log(x, 0.4342944622039795L, 1.9699272335463627e-08L); }

double log1p(double x)
{
    let sum = 1.0L + x;
    let lost = x - (sum - 1.0L);
    return select(sum == 1.0L, x, log(sum) + select(abs(x) < 1.0L, lost / sum, 0.0L));
}

double pow(double x, double y)
{
    if (y == 0.0L || x == 1.0L)
        return 1.0L;
    let size = abs(x);
    let whole = floor(y) == y;
    let ordinary = and(size > 0.0L, is_finite(x));
    if (isnan(x) || isnan(y) || (is_negative(x) && ordinary && !whole))
        return double_not_a_number();
    var power = select(size == 1.0L, 1.0L, select((size > 1.0L) == (y > 0.0L), double_infinity(), 0.0L));
    if (ordinary && is_finite(y))
    {
        double log_low;
        let log_high = split_log(size, log_low);
        let y_high = leading_bits(y);
        power = exp_of_sum(y_high * log_high, mad(y - y_high, log_high, y * log_low));
    }
    if (whole && y > 0.0L && floor(size) == size)
        power = round(power);
    return select(is_negative(x) && whole && floor(0.5L * y) != 0.5L * y, -power, power);
}

double tanh(double x)
{
    let less = expm1(-2.0L * abs(x));
    return copysign(less / (less + 2.0L), x);
}

static const uint LONG_TWO_OVER_PI[39] = {
    0x00000000, 0x00000000, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041,
    0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0, 0x06492eea, 0x09d1921c, 0xfe1deb1c, 0xb129a73e,
    0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41, 0x3991d639, 0x835339f4, 0x9c845f8b, 0xbdf9283b,
    0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f, 0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d,
    0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea, 0x6bfb5fb1, 0x1f8d5d08, 0x56033046,
};

// Splits a finite x >= 0 into quarter turns and what is left, by Payne and Hanek's method.
double reduce_angle(double x, out uint quarters)
{
    quarters = 0;
    if (x < 0.785L)
        return x;
    let m = uint2(words(x).x, (words(x).y & 0xfffff) | 0x100000);
    let start = uint(exponent_field(x) - 1013);
    uint product[6] = {};  // Most significant first, modulo a turn.
    for (int part = 0; part < 2; part++)
    {
        uint carry = 0;
        for (int i = 5; i >= part; i--)
        {
            let word = funnel(LONG_TWO_OVER_PI[start / 32 + i], LONG_TWO_OVER_PI[start / 32 + i + 1], start % 32);
            let low = word * m[part] + carry;
            product[i - part] += low;
            carry = mul_high(word, m[part]) + uint(low < carry) + uint(product[i - part] < low);
        }
    }
    quarters = (product[0] + (1u << 29)) >> 30;
    var fraction = double(int(product[0] - (quarters << 30)));
    for (int i = 1; i < 4; i++)
        fraction += scaled(double(product[i]), -32 * i);
    return scaled(fraction, -30) * DOUBLE_HALF_PI;
}

// sin(|x| + shift pi / 2)
double shifted_sin(double x, uint shift)
{
    if (!is_finite(x))
        return double_not_a_number();
    uint quarters;
    let r = reduce_angle(abs(x), quarters);
    quarters += shift;
    let cosine = int(quarters & 1);
    var series = 1.0L;
    for (int k = 19 - cosine; k > 1; k -= 2)
        series = 1.0L - series * r * r / double(k * (k - 1));
    return select(cosine == 1, series, series * r) * select((quarters & 2) == 0, 1.0L, -1.0L);
}

double sin(double x) { return shifted_sin(x, 0) * select(is_negative(x), -1.0L, 1.0L); }
double cos(double x) { return shifted_sin(x, 1); }

double atan2(double y, double x)
{
    let small = min(abs(x), abs(y));
    let large = max(abs(x), abs(y));
    let t = select(small == large, select(large == 0.0L, 0.0L, 1.0L), small / large);
    let turned = t > 0.4142L;
    let u = select(turned, (t - 1.0L) / (t + 1.0L), t);
    var series = 0.0L;
    for (int k = 43; k > 0; k -= 2)
        series = 1.0L / double(k) - series * u * u;
    let octant = mad(series, u, select(turned, 0.5L * DOUBLE_HALF_PI, 0.0L));
    let quadrant = select(abs(y) > abs(x), DOUBLE_HALF_PI - octant, octant);
    return copysign(select(is_negative(x), 2.0L * DOUBLE_HALF_PI - quadrant, quadrant), y);
}

}
