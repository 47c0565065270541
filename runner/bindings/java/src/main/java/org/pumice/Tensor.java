package org.pumice;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;

/** Elements in row-major order, in a direct buffer that the collector frees. A number is a tensor of no dimensions. */
public final class Tensor {
    private static final int MOST_DIMENSIONS = 64;

    final DType dtype;
    final long[] shape;
    final ByteBuffer data; // It has exactly the tensor's bytes.

    private Tensor(DType dtype, long[] shape, ByteBuffer data) {
        this.dtype = dtype;
        this.shape = shape.clone();
        this.data = data;
    }

    /** A tensor of zeros. */
    public static Tensor allocate(DType dtype, long... shape) {
        return new Tensor(dtype, shape, ByteBuffer.allocateDirect(bytes(dtype, shape)));
    }

    /** Shares the bytes of a direct buffer from its position on. They must be in the machine's own order. */
    public static Tensor wrap(ByteBuffer data, DType dtype, long... shape) {
        ByteBuffer own = writable(data);
        int size = bytes(dtype, shape);
        if (own.capacity() < size) {
            throw new IllegalArgumentException(
                dtype + Arrays.toString(shape) + " has " + size + " bytes, but the buffer has " + own.capacity() + ".");
        }
        own.limit(size);
        return new Tensor(dtype, shape, own.slice());
    }

    /** A copy, as FLOAT32. */
    public static Tensor of(float[] values, long... shape) {
        Tensor tensor = holding(values.length, DType.FLOAT32, shape);
        tensor.getData().asFloatBuffer().put(values);
        return tensor;
    }

    /** A copy, as INT32. */
    public static Tensor of(int[] values, long... shape) {
        Tensor tensor = holding(values.length, DType.INT32, shape);
        tensor.getData().asIntBuffer().put(values);
        return tensor;
    }

    /** A copy, as INT64. */
    public static Tensor of(long[] values, long... shape) {
        Tensor tensor = holding(values.length, DType.INT64, shape);
        tensor.getData().asLongBuffer().put(values);
        return tensor;
    }

    public DType getDtype() {
        return dtype;
    }

    public long[] getShape() {
        return shape.clone();
    }

    /** A new view of the tensor's own bytes, in the machine's order. */
    public ByteBuffer getData() {
        return data.duplicate().order(ByteOrder.nativeOrder());
    }

    /** A copy of a FLOAT32 tensor's elements. */
    public float[] toFloatArray() {
        float[] values = new float[count(DType.FLOAT32)];
        getData().asFloatBuffer().get(values);
        return values;
    }

    /** A copy of an INT32 tensor's elements. */
    public int[] toIntArray() {
        int[] values = new int[count(DType.INT32)];
        getData().asIntBuffer().get(values);
        return values;
    }

    /** A copy of an INT64 tensor's elements. */
    public long[] toLongArray() {
        long[] values = new long[count(DType.INT64)];
        getData().asLongBuffer().get(values);
        return values;
    }

    @Override
    public String toString() {
        return dtype + Arrays.toString(shape);
    }

    /** The remaining bytes of a buffer that native code may write to, as it does to an input that a model changes. */
    static ByteBuffer writable(ByteBuffer data) {
        if (!data.isDirect() || data.isReadOnly()) {
            throw new IllegalArgumentException("The buffer must be direct and writable. Use ByteBuffer.allocateDirect.");
        }
        return data.slice();
    }

    private int count(DType wanted) {
        if (dtype != wanted) {
            throw new IllegalStateException("The tensor is " + dtype + ", not " + wanted + ". Read it with getData().");
        }
        return data.capacity() / dtype.getSize();
    }

    private static Tensor holding(int count, DType dtype, long[] shape) {
        if (bytes(dtype, shape) / dtype.getSize() != count) {
            throw new IllegalArgumentException(count + " values do not have the shape " + Arrays.toString(shape) + ".");
        }
        return allocate(dtype, shape);
    }

    private static int bytes(DType dtype, long[] shape) {
        double size = dtype.getSize(); // It is exact as far as a buffer can reach.
        for (long extent : shape) {
            size *= extent < 0 ? Double.NaN : extent;
        }
        if (!(size <= Integer.MAX_VALUE) || shape.length > MOST_DIMENSIONS) {
            throw new IllegalArgumentException(
                dtype + Arrays.toString(shape) + " has a negative extent, or is more than a buffer can hold.");
        }
        return (int) size;
    }
}
