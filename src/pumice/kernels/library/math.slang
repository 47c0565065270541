// The float functions that generated kernels call, good to a few units in the last place on any driver.
//
// Vulkan promises little of its own: log is not relatively accurate near 1, sin is good to 2^-11 in [-pi, pi] alone,
// and pow and tanh are undefined or overflow for ordinary arguments. Only exp2 near 0, rsqrt and division are relied on
// here. mad need not be fused, so a product that must be exact has factors of 12 bits.
//
// Drivers copy a function into each place that calls it, so none indexes an array, and `ir/length.py` has their lengths.

__exported import math_double;
__exported import math_bits;
__exported import math_exact;

// What is known of the device. `spelling.py` defines them for each kernel, and false is right on any.
extern static const bool DIVIDES_EXACTLY = false;
extern static const bool FUSES_MAD = false;
extern static const bool KEEPS_EDGES = false;  // Its rounding keeps ties and the sign of zero, and its exp2 keeps NaN.

namespace math
{

static const uint SIGN = 0x80000000;
static const uint INFINITY_BITS = 0x7f800000;
static const float LOG2_E = 1.44269504;
static const float LN2_HIGH = 0.693115234375;
static const float LN2_LOW = 3.19461849e-05;
static const float HALF_PI = 1.57079633;

float infinity() { return asfloat(INFINITY_BITS); }
float not_a_number() { return asfloat(0x7fc00000u); }
bool is_finite(float x) { return (asuint(x) & INFINITY_BITS) != INFINITY_BITS; }
bool is_nan(float x) { return (asuint(x) & ~SIGN) > INFINITY_BITS; }
bool is_negative(float x) { return asint(x) < 0; }
float copysign(float x, float sign) { return asfloat((asuint(x) & ~SIGN) | (asuint(sign) & SIGN)); }
float power_of_two(int n) { return asfloat((n + 127) << 23); }
float leading_bits(float x) { return asfloat(asuint(x) & 0xfffff000); }

float mad(float a, float b, float c) { return ::mad(a, b, c); }
float min(float a, float b) { return select(or(a < b, isnan(a)), a, b); }
float max(float a, float b) { return select(or(a > b, isnan(a)), a, b); }
float rsqrt(float x) { return ::rsqrt(x); }
float fast_div(float a, float b) { return a / b; }

// A byte of a word, less a whole number, without the conversion instruction, which GPUs run slowly. The byte is left
// where it lies in the mantissa, under an exponent that makes its lowest bit worth one.
float level(uint word, uint place, uint zero)
{
    let shift = (place & 1) * 8;
    let power = (127 + 23 - shift) << 23;
    return asfloat(word >> (place & 2) * 8 & 255u << shift | power) - asfloat(power | zero << shift);
}

// The half in a word's low bits, even if it is subnormal, as the scales of blocks often are.
float from_half(uint bits)
{
    let subnormal = copysign(float(bits & 0x3ff) * power_of_two(-24), asfloat(bits << 16));
    return select((bits & 0x7c00) == 0, subnormal, unpackHalf2x16ToFloat(bits).x);
}

// x * 0, which drivers take for zero even where it is NaN.
float times_zero(float x) { return select(is_finite(x), copysign(0.0, x), not_a_number()); }

// Where the processor has no instruction as wide as its vectors, Mesa's software driver rounds by way of an integer.
float signed_like(float whole, float x) { return KEEPS_EDGES ? whole : copysign(whole, x); }
float floor(float x) { return signed_like(::floor(x), x); }
float ceil(float x) { return signed_like(::ceil(x), x); }
float trunc(float x) { return signed_like(::trunc(x), x); }

// A tie may go either way.
float nearest_whole(float x) { return spirv_asm { result:$$float = OpExtInst glsl450 RoundEven $x }; }

float round(float x)
{
    if (KEEPS_EDGES)
        return nearest_whole(x);
    let whole_from = 8388608.0;
    return select(abs(x) < whole_from, copysign(exact_sub(exact_add(abs(x), whole_from), whole_from), x), x);
}

// c - a b without rounding the product, where that is close to c.
float residual_of(float a, float b, float c)
{
    if (FUSES_MAD)
        return mad(-a, b, c);
    let a_high = leading_bits(a);
    let a_low = exact_sub(a, a_high);
    let b_high = leading_bits(b);
    let b_low = exact_sub(b, b_high);
    // Each product is exact, so only the order of the sums matters.
    let leading = exact_sub(exact_sub(c, a_high * b_high), a_high * b_low);
    let residual = exact_sub(exact_sub(leading, a_low * b_high), a_low * b_low);
    return select(abs(c) > 1e-30, residual, 0.0);  // Or some of its terms may have been flushed to zero.
}

// Correctly rounded, on GPUs that multiply by a reciprocal.
float div(float a, float b)
{
    if (DIVIDES_EXACTLY)
        return a / b;
    let scale = select(abs(b) > 8.5e37, 0.25, 1.0);  // The reciprocal of anything larger is subnormal.
    let numerator = a * scale;
    let divisor = b * scale;
    let reciprocal = 1.0 / divisor;
    let quotient = numerator * reciprocal;
    let residual = residual_of(quotient, divisor, numerator);
    // A driver that splits a multiply-add may take the reciprocal out of both terms, and the residual is lost.
    let corrected = FUSES_MAD ? mad(residual, reciprocal, quotient) : exact_add(residual * reciprocal, quotient);
    return select(and(residual != 0.0, is_finite(corrected)), corrected, quotient);
}

// One Newton step on an exact residual, so that the root of a square is exact.
float sqrt(float x)
{
    let root = ::sqrt(x);
    let high = leading_bits(root);
    let low = exact_sub(root, high);
    let residual = mad(-low, low, mad(-2.0 * high, low, mad(-high, high, x)));
    return select(and(x > 1e-30, x < 1e38), mad(residual, 0.5 / root, root), root);
}

// Exact: long division of the significands, eight bits at a time.
float fmod(float a, float b)
{
    let x = asuint(a) & ~SIGN;
    let y = asuint(b) & ~SIGN;
    let top = ::max(x >> 23, 1);
    let bottom = ::max(y >> 23, 1);
    let divisor = ::max(y - ((bottom - 1) << 23), 1);
    var rest = x - ((top - 1) << 23);
    for (int left = int(top - bottom); left >= 0; left -= 8)
        rest = (rest << ::min(left, 8)) % divisor;
    let size = exact_mul(float(rest) * power_of_two(-23), asfloat(bottom << 23));
    return select(or(x >= INFINITY_BITS, y - 1 >= INFINITY_BITS), not_a_number(), select(x < y, a, copysign(size, a)));
}

float round_to_bfloat16(float x)
{
    let bits = asuint(x);
    return select(isnan(x), not_a_number(), asfloat((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000));
}

float round_to_half(float x)
{
    let bits = asuint(x) & ~SIGN;
    let normal = (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
    let subnormal = asuint(round(abs(x) * power_of_two(24)) * power_of_two(-24));
    let rounded = select(bits < 0x38800000, subnormal, select(normal > 0x477fe000, INFINITY_BITS, normal));
    return select(isnan(x), not_a_number(), asfloat(rounded | (asuint(x) & SIGN)));
}

// Exponentials and logarithms

float exp2(float x) { return KEEPS_EDGES ? ::exp2(x) : select(is_nan(x), x, ::exp2(x)); }

// The n of x = n ln 2 + r. Where 2^n would leave the range of floats, r grows instead.
float doublings(float x) { return clamp(nearest_whole(x * LOG2_E), -126.0, 127.0); }

// For |r| <= 0.36.
float expm1_near_zero(float r)
{
    let leading = mad(mad(mad(1.9919346e-4, r, 1.3945147e-3), r, 8.333264e-3), r, 4.1666303e-2);
    return mad(mad(mad(leading, r, 0.16666667), r, 0.5) * r, r, r);
}

float exp(float x)
{
    let n = doublings(x);
    return exp2(mad(n, -LN2_LOW, mad(n, -LN2_HIGH, x)) * LOG2_E) * power_of_two(int(n));
}

// For activations: the relative error grows to |x| units in the last place.
float fast_exp(float x) { return exp2(x * LOG2_E); }

float expm1(float x)
{
    let n = doublings(x);
    let scale = power_of_two(int(n));
    let near = mad(scale, expm1_near_zero(mad(n, -LN2_LOW, mad(n, -LN2_HIGH, x))), exact_sub(scale, 1.0));
    return select(abs(x) < 20.0, select(x == 0.0, x, near), exp(x) - 1.0);
}

// Splits a positive x into m 2^e, with m between sqrt(1/2) and sqrt(2). Subnormals are read as integers, never flushed.
float significand(float x, out float e)
{
    let subnormal = asint(x) < 0x00800000;
    let bits = asint(select(subnormal, float(asint(x)), x));
    let exponent = (bits - 0x3f3504f3) >> 23;
    e = float(exponent - select(subnormal, 149, 0));
    return asfloat(bits - (exponent << 23));
}

// log((1 + s) / (1 - s)) = 2s + s atanh_tail(s), for |s| < 0.172.
float atanh_tail(float s)
{
    let z = s * s;
    return z * mad(mad(mad(mad(2.0 / 11.0, z, 2.0 / 9.0), z, 2.0 / 7.0), z, 0.4), z, 2.0 / 3.0);
}

// `y` where x is finite and positive, and elsewhere what every logarithm gives.
float with_log_limits(float x, float y)
{
    let limit = select((asuint(x) & ~SIGN) == 0, -infinity(), select(is_negative(x), not_a_number(), x));
    return select(asuint(x) - 1 < INFINITY_BITS - 1, y, limit);
}

float log(float x)
{
    float e;
    let f = exact_sub(significand(x, e), 1.0);
    let s = f / (2.0 + f);
    return with_log_limits(x, mad(e, LN2_HIGH, exact_add(f, mad(s, atanh_tail(s) - f, e * LN2_LOW))));
}

float log1p(float x)
{
    let sum = exact_add(1.0, x);
    let lost = exact_sub(x, exact_sub(sum, 1.0));
    return select(sum == 1.0, x, log(sum) + select(abs(x) < 1.0, lost / sum, 0.0));
}

// The logarithm of a finite positive x, as a leading part of 12 bits and the rest.
float split_log(float x, out float low)
{
    float e;
    let m = significand(x, e);
    let reciprocal = 1.0 / (m + 1.0);
    let f = exact_sub(m, 1.0);
    let s = f * reciprocal;
    let s_high = leading_bits(s);
    let sum_high = leading_bits(m + 1.0);
    let s_low = mad(-s_high, exact_sub(m, sum_high - 1.0), mad(-s_high, sum_high, f)) * reciprocal;
    let tail = mad(s, atanh_tail(s), mad(e, LN2_LOW, 2.0 * s_low));
    let high = leading_bits(mad(e, LN2_HIGH, 2.0 * s_high) + tail);
    low = exact_add(mad(2.0, s_high, mad(e, LN2_HIGH, -high)), tail);
    return high;
}

// log(x) times a factor in two parts. Rounded only once, so a power of the base gives a whole number.
float scaled_log(float x, float factor_high, float factor_low)
{
    float low;
    let high = split_log(x, low);
    return with_log_limits(x, mad(high, factor_high, mad(high, factor_low, low * (factor_high + factor_low))));
}

float log2(float x) { return scaled_log(x, 1.4423828125, 3.12228389e-4); }
float log10(float x) { return scaled_log(x, 0.4342041015625, 9.03803408e-5); }

// For a finite positive x. The logarithm is carried in two floats, since y magnifies its error.
float positive_pow(float x, float y)
{
    float log_low;
    let log_high = split_log(x, log_low);
    let y_high = leading_bits(y);
    let high = y_high * log_high;
    let low = mad(exact_sub(y, y_high), log_high, y * log_low);
    let n = nearest_whole((high + low) * LOG2_E);
    let first = int(n) >> 1;
    let r = exact_add(mad(n, -LN2_HIGH, high), mad(n, -LN2_LOW, low));
    let power = exact_mul((1.0 + expm1_near_zero(r)) * power_of_two(first), power_of_two(int(n) - first));
    return select(abs(high) < 110.0, power, select(high > 0.0, infinity(), 0.0));
}

float pow(float x, float y)
{
    let size = abs(x);
    let whole = ::floor(y) == y;
    let ordinary = asuint(size) - 1 < INFINITY_BITS - 1;
    let limit = select((size > 1.0) == (y > 0.0), infinity(), 0.0);
    var power = select(and(ordinary, is_finite(y)), positive_pow(size, y), select(size == 1.0, 1.0, limit));
    power = select(and(whole, and(y > 0.0, ::floor(size) == size)), nearest_whole(power), power);
    let even = ::floor(0.5 * y) == 0.5 * y;
    let mirrored = select(whole, select(even, power, -power), select(ordinary, not_a_number(), power));
    power = select(is_negative(x), mirrored, power);
    return select(or(y == 0.0, x == 1.0), 1.0, select(or(isnan(x), isnan(y)), not_a_number(), power));
}

float tanh(float x)
{
    let z = x * x;
    let near = mad(mad(mad(mad(0.01645828, z, -0.05268391), z, 0.13320939), z, -0.3333296), z, 1.0);
    let far = 1.0 - 2.0 / (fast_exp(2.0 * abs(x)) + 1.0);
    return copysign(select(abs(x) < 0.55, near * x, far), x);
}

float erf(float x)
{
    let z = x * x;
    let a = ::min(abs(x), 4.0);
    let leading = mad(mad(mad(7.888912e-5, z, -8.020785e-4), z, 5.1895296e-3), z, -2.6854442e-2);
    let near = mad(mad(mad(mad(leading, z, 0.112836), z, -0.37612626), z, 0.12837917), x, x);
    let log_tail = mad(mad(mad(-1.6583699e-3, a, 2.1309454e-2), a, -0.1278376), a, -0.94428146);
    let far = 1.0 - exp2(mad(mad(log_tail, a, -1.6120824), a, -3.8665384e-3));
    return select(z >= 1.0, copysign(far, x), near);
}

// The heart of GELU, to an absolute error of 1e-7: the tail's logarithm is one polynomial.
float normal_cdf(float x)
{
    let a = abs(x);
    let leading = mad(mad(mad(mad(-2.33482e-6, a, 3.3736214e-5), a, -1.6128602e-4), a, -1.9172268e-4), a, 7.12689e-3);
    let tail = exp2(mad(mad(mad(mad(leading, a, -0.05253363), a, -0.45919827), a, -1.151106), a, -1.0));
    return select(x > 0.0, 1.0 - tail, tail);
}

// Angles

// The 96 bits of 2 / pi from `start` on, counting from 32 before the point.
uint3 bits_of_two_over_pi(uint start)
{
    let first = uint4(0, 0xa2f9836e, 0x4e441529, 0xfc2757d1);
    let second = uint4(0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab);
    let words = words_from(choose(start < 128, first, second), second, start / 32);
    return funnel(words.xyz, words.yzw, start % 32);
}

// Splits x >= 0 into quarter turns and what is left, between -pi/4 and pi/4.
float reduce_angle(float x, out uint quarters)
{
    if (x < 6000.0)
    {
        let n = nearest_whole(x * 0.636619772);
        quarters = uint(n);
        return mad(n, -6.2233722e-14, mad(n, 8.706138e-10, mad(n, 4.4535846e-06, mad(n, -1.57080078125, x))));
    }
    // Payne and Hanek's method: of the bits of 2 / pi, only these 96 bear on x modulo a turn.
    let m = (asuint(x) & 0x7fffff) | 0x800000;
    let window = bits_of_two_over_pi((asuint(x) >> 23 & 0xff) - 120);
    let low = m * window.y + mul_high(m, window.z);
    let high = m * window.x + mul_high(m, window.y) + uint(low < m * window.y);
    quarters = (high + (1u << 29)) >> 30;
    let fraction = mad(float(low), power_of_two(-32), float(int(high - (quarters << 30))));
    return select(is_finite(x), fraction * (HALF_PI * power_of_two(-30)), not_a_number());
}

// sin(|x| + shift pi / 2)
float shifted_sin(float x, uint shift)
{
    uint quarters;
    let r = reduce_angle(abs(x), quarters);
    let z = r * r;
    quarters += shift;
    let sine = mad(mad(mad(-1.9505207e-4, z, 8.33209e-3), z, -0.16666654) * z, r, r);
    let cosine = mad(mad(mad(mad(2.442488e-5, z, -1.3887251e-3), z, 4.1666646e-2), z, -0.5), z, 1.0);
    return asfloat(asuint(select((quarters & 1) == 0, sine, cosine)) ^ (quarters << 30 & SIGN));
}

float sin(float x) { return asfloat(asuint(shifted_sin(x, 0)) ^ (asuint(x) & SIGN)); }
float cos(float x) { return shifted_sin(x, 1); }

float atan2(float y, float x)
{
    let small = min(abs(x), abs(y));
    let large = max(abs(x), abs(y));
    let t = select(small == large, select(large == 0.0, 0.0, 1.0), div(small, large));
    let z = t * t;
    let leading = mad(mad(mad(mad(2.9743158e-3, z, -1.6580183e-2), z, 4.355207e-2), z, -7.580467e-2), z, 0.10678894);
    let octant = mad(mad(mad(mad(leading, z, -0.14214198), z, 0.19994137), z, -0.33333167) * z, t, t);
    let quadrant = select(abs(y) > abs(x), HALF_PI - octant, octant);
    return copysign(select(is_negative(x), 2.0 * HALF_PI - quadrant, quadrant), y);
}

}
