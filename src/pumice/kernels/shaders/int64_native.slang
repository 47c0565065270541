// 64-bit integers on a device that has them. int64_pairs has the same names.
module int64_native;

public typealias i64 = int64_t;

public i64 from_words(uint low, uint high) { return i64(uint64_t(low) | uint64_t(high) << 32); }
