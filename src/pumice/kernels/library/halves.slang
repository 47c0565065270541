// What happens to a float on its way into a half. None of it depends on how a device converts.

import math;

namespace halves
{

static const float LARGEST = 65504.0;
static const uint TOO_LARGE = 0x477ff000;  // 65520, the least that rounds to infinity.
static const uint NOTHING_SEEN = 0xffffffff;

// How far a magnitude is past TOO_LARGE. What fits wraps round, and so comes after infinity and NaN: the least excess
// of any number of values tells whether one of them is both finite and too large.
uint excess(float x) { return (asuint(x) << 1) - (TOO_LARGE << 1); }
bool overflowed(uint least_excess) { return least_excess < (math::INFINITY_BITS - TOO_LARGE) << 1; }

float saturated(float x) { return select(math::is_finite(x), clamp(x, -LARGEST, LARGEST), x); }

// Vulkan lets packHalf2x16 truncate, as AMD and Adreno do. This gives the nearest half, which no rule then changes.
float rounded(float x)
{
    let exponent = max(asuint(x) & math::INFINITY_BITS, (127u - 14u) << 23);
    let spacing = exponent - (10u << 23);
    return math::round(x * asfloat((254u << 23) - spacing)) * asfloat(spacing);
}

}
