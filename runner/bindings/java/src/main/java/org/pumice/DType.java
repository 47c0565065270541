package org.pumice;

/** The type of a tensor's elements. */
public enum DType {
    // In the order of pumice_dtype.
    BOOL(1),
    UINT8(1),
    INT8(1),
    INT16(2),
    INT32(4),
    UINT32(4),
    INT64(8),
    FLOAT16(2),
    BFLOAT16(2),
    FLOAT32(4),
    FLOAT64(8),
    COMPLEX64(8),
    COMPLEX128(16);

    private final int size;

    DType(int size) {
        this.size = size;
    }

    /** The bytes in one element. */
    public int getSize() {
        return size;
    }
}
