package org.pumice;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;

/**
 * All that jni.c knows of Java. Text crosses as UTF-8 with a final zero, since JNI's own encoding is not quite that.
 * The callers have checked every argument.
 */
final class Native {
    static {
        System.loadLibrary("pumice_jni");
    }

    private Native() {}

    /** From the path if there is one, or else from the memory, or else from the descriptor. */
    static native long load(byte[] path, ByteBuffer memory, int descriptor, long offset, long size, byte[] device,
                            byte[] pipelineCache);

    static native void free(long program);

    /** An output whose place is null gets a buffer of its own. */
    static native Tensor[] call(long program, byte[] method, int[] dtypes, long[][] shapes, ByteBuffer[] data,
                                ByteBuffer[] places);

    static native void interrupt(long program);

    static native void reset(long program);

    static native void saveState(long program, byte[] path);

    static native void loadState(long program, byte[] path);

    /** Null past the last, as the next is. */
    static native String methodName(long program, int index);

    static native TensorInfo describe(long program, byte[] method, boolean isOutput, int index);

    static native String deviceName(long program);

    static native String warning(long program);

    static byte[] encoded(String text) {
        if (text != null && text.indexOf(0) >= 0) {
            throw new IllegalArgumentException("A name or path holds the character zero.");
        }
        return text == null ? null : (text + '\0').getBytes(StandardCharsets.UTF_8);
    }

    // Native code calls the rest.

    static String text(byte[] bytes) {
        return new String(bytes, StandardCharsets.UTF_8);
    }

    static Throwable exception(int status, String message) {
        return new PumiceException(PumiceException.Kind.values()[status - 1], message);
    }

    static TensorInfo info(String name, int dtype, long[] shape) {
        return new TensorInfo(name, DType.values()[dtype], shape);
    }

    static Tensor[] tensors(int count) {
        return new Tensor[count];
    }

    /** A result in the place that it was given, or else a copy of the memory that is lent. */
    static Tensor tensor(int dtype, long[] shape, ByteBuffer place, ByteBuffer lent) {
        if (place != null) {
            return Tensor.wrap(place, DType.values()[dtype], shape);
        }
        Tensor tensor = Tensor.allocate(DType.values()[dtype], shape);
        if (lent != null) {
            tensor.getData().put(lent);
        }
        return tensor;
    }
}
