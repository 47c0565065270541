package org.pumice;

import java.util.Arrays;

/** An input or an output of a method. */
public final class TensorInfo {
    private final String name;
    private final DType dtype;
    private final long[] shape;

    TensorInfo(String name, DType dtype, long[] shape) {
        this.name = name;
        this.dtype = dtype;
        this.shape = shape;
    }

    public String getName() {
        return name;
    }

    public DType getDtype() {
        return dtype;
    }

    /** An extent that varies is -1. */
    public long[] getShape() {
        return shape.clone();
    }

    @Override
    public String toString() {
        return name + ": " + dtype + Arrays.toString(shape);
    }
}
