// 64-bit integers on a device that has them. int64_pairs has the same names.
module int64_native;

public typealias i64 = int64_t;

public i64 from_words(uint low, uint high) { return i64(uint64_t(low) | uint64_t(high) << 32); }

// Truncates. By way of magnitudes: NVIDIA's driver can get a - a / b * b wrong for a negative a.
public i64 quotient(i64 a, i64 b)
{
    let size = i64(uint64_t(abs(a)) / uint64_t(abs(b)));
    return select((a ^ b) < 0, -size, size);
}
