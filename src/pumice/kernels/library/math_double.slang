// The functions of math.slang for doubles, of which Vulkan has only arithmetic and roots to rely on.
//
// These are plain series, and all their arithmetic is marked exact: float64 is asked for when accuracy matters, not
// speed. None needs 64-bit integers.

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
double sqrt(double x) { return spirv_asm { result:$$double = OpExtInst glsl450 Sqrt $x }; }
double rsqrt(double x) { return 1.0L / sqrt(x); }
double div(double a, double b) { return a / b; }
double fast_div(double a, double b) { return a / b; }
double times_zero(double x) { return select(is_finite(x), copysign(0.0L, x), double_not_a_number()); }

// Unless the processor has AVX-512, Mesa's software driver rounds doubles as if they were floats.
double round(double x)
{
    let whole_from = 4503599627370496.0L;
    return select(abs(x) < whole_from, copysign(abs(x) + whole_from - whole_from, x), x);
}

double floor(double x) { return select(round(x) > x, round(x) - 1.0L, round(x)); }
double ceil(double x) { return -floor(-x); }
double trunc(double x) { return copysign(floor(abs(x)), x); }

// Exact: each round takes away the largest b 2^n that fits.
double fmod(double a, double b)
{
    let divisor = abs(b);
    var rest = select(and(is_finite(a), divisor > 0.0L), abs(a), double_not_a_number());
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
    [ForceUnroll]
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
    [ForceUnroll]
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
    let size = abs(x);
    let whole = round(y) == y;
    let ordinary = and(size > 0.0L, is_finite(x));
    double log_low;
    let log_high = split_log(size, log_low);
    let y_high = leading_bits(y);
    let limit = select(size == 1.0L, 1.0L, select((size > 1.0L) == (y > 0.0L), double_infinity(), 0.0L));
    var power = exp_of_sum(y_high * log_high, mad(y - y_high, log_high, y * log_low));
    power = select(and(ordinary, is_finite(y)), power, limit);
    power = select(and(whole, and(y > 0.0L, round(size) == size)), round(power), power);
    power = select(and(is_negative(x), and(whole, round(0.5L * y) != 0.5L * y)), -power, power);
    let undefined = or(or(isnan(x), isnan(y)), and(is_negative(x), and(ordinary, !whole)));
    return select(or(y == 0.0L, x == 1.0L), 1.0L, select(undefined, double_not_a_number(), power));
}

double tanh(double x)
{
    let less = expm1(-2.0L * abs(x));
    return copysign(less / (less + 2.0L), x);
}

// Four words of 2 / pi, counting from 64 bits before the point.
uint4 row_of_two_over_pi(uint row)
{
    var words = uint4(0x00000000, 0x00000000, 0xa2f9836e, 0x4e441529);
    words = choose(row > 0, uint4(0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041), words);
    words = choose(row > 1, uint4(0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0), words);
    words = choose(row > 2, uint4(0x06492eea, 0x09d1921c, 0xfe1deb1c, 0xb129a73e), words);
    words = choose(row > 3, uint4(0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41), words);
    words = choose(row > 4, uint4(0x3991d639, 0x835339f4, 0x9c845f8b, 0xbdf9283b), words);
    words = choose(row > 5, uint4(0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f), words);
    words = choose(row > 6, uint4(0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d), words);
    words = choose(row > 7, uint4(0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea), words);
    return choose(row > 8, uint4(0x6bfb5fb1, 0x1f8d5d08, 0x56033046, 0x00000000), words);
}

// One word of a long product, from its least significant on.
uint multiply_word(uint word, uint2 factor, inout uint2 carry)
{
    let low = word * factor.x + carry.x;
    let spill = mul_high(word, factor.x) + uint(low < carry.x);
    let middle = word * factor.y + spill;
    let sum = middle + carry.y;
    carry = uint2(sum, mul_high(word, factor.y) + uint(middle < spill) + uint(sum < middle));
    return low;
}

// Splits a finite x >= 0 into quarter turns and what is left, by Payne and Hanek's method.
double reduce_angle(double x, out uint quarters)
{
    let m = uint2(words(x).x, (words(x).y & 0xfffff) | 0x100000);
    let start = uint(exponent_field(x) - 1013);
    let middle_row = row_of_two_over_pi(start / 128 + 1);
    let first = words_from(row_of_two_over_pi(start / 128), middle_row, start / 32);
    let second = words_from(middle_row, row_of_two_over_pi(start / 128 + 2), start / 32);
    // Only these six words bear on x modulo a turn.
    let leading_words = funnel(first, uint4(first.yzw, second.x), start % 32);
    let last_words = funnel(second.xy, second.yz, start % 32);
    var carry = uint2(0);
    multiply_word(last_words.y, m, carry);
    multiply_word(last_words.x, m, carry);
    uint4 product;
    [ForceUnroll]
    for (int i = 3; i >= 0; i--)
        product[i] = multiply_word(leading_words[i], m, carry);
    let small = x < 0.785L;
    quarters = select(small, 0u, (product.x + (1u << 29)) >> 30);
    let word = 1.0L / 4294967296.0L;
    let leading = mad(double(product.y), word, double(int(product.x - (quarters << 30))));
    let fraction = mad(mad(double(product.w), word, double(product.z)), word * word, leading);
    return select(small, x, fraction * (4.0L * word * DOUBLE_HALF_PI));
}

// sin(|x| + shift pi / 2)
double shifted_sin(double x, uint shift)
{
    uint quarters;
    let r = reduce_angle(abs(x), quarters);
    quarters += shift;
    let cosine = int(quarters & 1);
    var series = 1.0L;
    [ForceUnroll]
    for (int k = 19; k > 1; k -= 2)
        series = 1.0L - series * (r * r) / double((k - cosine) * (k - cosine - 1));
    let sine = select(cosine == 1, series, series * r) * select((quarters & 2) == 0, 1.0L, -1.0L);
    return select(is_finite(x), sine, double_not_a_number());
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
    [ForceUnroll]
    for (int k = 43; k > 0; k -= 2)
        series = 1.0L / double(k) - series * u * u;
    let octant = mad(series, u, select(turned, 0.5L * DOUBLE_HALF_PI, 0.0L));
    let quadrant = select(abs(y) > abs(x), DOUBLE_HALF_PI - octant, octant);
    return copysign(select(is_negative(x), 2.0L * DOUBLE_HALF_PI - quadrant, quadrant), y);
}

}
