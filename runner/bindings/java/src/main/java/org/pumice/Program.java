package org.pumice;

import java.io.Closeable;
import java.io.File;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/**
 * A .pumice file on a Vulkan device. It holds the device's memory until it is closed.
 *
 * <p>Threads may share one, and take turns. Whatever fails throws a {@link PumiceException}. Wherever a method is named,
 * null means "forward", or the only one.
 */
public final class Program implements Closeable {
    private final Object closing = new Object(); // Unlike the program's own lock, it is free during a call.
    private final Map<String, List<TensorInfo>> inputs = new LinkedHashMap<>();
    private final Map<String, List<TensorInfo>> outputs = new LinkedHashMap<>();
    private long handle;

    private Program(String path, ByteBuffer memory, int descriptor, long offset, long size, Options options) {
        handle = Native.load(Native.encoded(path), memory, descriptor, offset, size, Native.encoded(options.device),
                             Native.encoded(options.pipelineCache));
        String method;
        for (int i = 0; (method = Native.methodName(handle, i)) != null; i++) {
            inputs.put(method, describe(method, false));
            outputs.put(method, describe(method, true));
        }
    }

    /** Checks the whole file, and puts the plan that suits the device best on it. The file is not needed afterwards. */
    public static Program load(File file, Options options) {
        return new Program(file.getPath(), null, -1, 0, 0, options);
    }

    public static Program load(File file) {
        return load(file, new Options());
    }

    /** From the remaining bytes of a buffer. One that is not direct is copied first. */
    public static Program load(ByteBuffer data, Options options) {
        ByteBuffer own = data.slice();
        return new Program(null, own.isDirect() ? own : ByteBuffer.allocateDirect(own.capacity()).put(own), -1, 0, 0,
                           options);
    }

    public static Program load(ByteBuffer data) {
        return load(data, new Options());
    }

    /** From part of an open file, such as an asset in an APK. A size of 0 means all the rest. The file stays open. */
    public static Program load(int descriptor, long offset, long size, Options options) {
        if (offset < 0 || size < 0) {
            throw new IllegalArgumentException("The offset " + offset + " or the size " + size + " is negative.");
        }
        return new Program(null, null, descriptor, offset, size, options);
    }

    public static Program load(int descriptor, long offset, long size) {
        return load(descriptor, offset, size, new Options());
    }

    public List<String> getMethods() {
        return new ArrayList<>(inputs.keySet());
    }

    /** The leaves of a method's arguments, in order. */
    public List<TensorInfo> inputs(String method) {
        return inputs.get(named(method));
    }

    public List<TensorInfo> outputs(String method) {
        return outputs.get(named(method));
    }

    /** Runs "forward", or the only method. Inputs that the model changes are written back. */
    public List<Tensor> run(Tensor... inputs) {
        return run((String) null, inputs);
    }

    /** Each result has a new buffer. */
    public List<Tensor> run(String method, Tensor... inputs) {
        return run(method, Arrays.asList(inputs), Collections.nCopies(outputs(method).size(), null));
    }

    /** Takes the inputs, and gives the results, by name. */
    public Map<String, Tensor> run(String method, Map<String, Tensor> inputs) {
        List<TensorInfo> wanted = inputs(method);
        Tensor[] ordered = wanted.stream().map(info -> inputs.get(info.getName())).toArray(Tensor[]::new);
        if (inputs.size() != ordered.length || Arrays.asList(ordered).contains(null)) {
            throw wrong(named(method) + " takes " + wanted + ", but was given " + inputs.keySet() + ".");
        }
        Map<String, Tensor> results = new LinkedHashMap<>();
        List<Tensor> given = run(method, ordered);
        for (int i = 0; i < given.size(); i++) {
            results.put(outputs(method).get(i).getName(), given.get(i));
        }
        return results;
    }

    /**
     * Writes each result into a direct buffer, from its position on, and gives tensors that share those. A loop that
     * calls this allocates no buffer, but for a result whose place is null.
     */
    public synchronized List<Tensor> run(String method, List<Tensor> inputs, List<ByteBuffer> places) {
        if (places.size() != outputs(method).size()) {
            throw wrong(named(method) + " gives " + outputs(method) + ", but has " + places.size() + " places.");
        }
        Tensor[] given = inputs.toArray(new Tensor[0]);
        int[] dtypes = new int[given.length];
        long[][] shapes = new long[given.length][];
        ByteBuffer[] data = new ByteBuffer[given.length];
        for (int i = 0; i < given.length; i++) {
            dtypes[i] = given[i].dtype.ordinal();
            shapes[i] = given[i].shape;
            data[i] = given[i].data;
        }
        ByteBuffer[] own = places.stream().map(x -> x == null ? null : Tensor.writable(x)).toArray(ByteBuffer[]::new);
        return Arrays.asList(Native.call(open(), Native.encoded(named(method)), dtypes, shapes, data, own));
    }

    /** Asks the call that another thread is making to stop where it next comes back to the host, as a loop does. */
    public void interrupt() {
        synchronized (closing) {
            if (handle != 0) {
                Native.interrupt(handle);
            }
        }
    }

    /** Why the last results may be wrong (a value was too large for float16), or null. */
    public synchronized String getWarning() {
        return Native.warning(open());
    }

    public synchronized String getDeviceName() {
        return Native.deviceName(open());
    }

    /** Puts what the model changes from call to call back as it was when the program was compiled. */
    public synchronized void reset() {
        Native.reset(open());
    }

    /** Writes that state as safetensors. */
    public synchronized void saveState(File file) {
        Native.saveState(open(), Native.encoded(file.getPath()));
    }

    public synchronized void loadState(File file) {
        Native.loadState(open(), Native.encoded(file.getPath()));
    }

    /** Waits for a call in progress. Results stay valid, and closing twice does no harm. */
    @Override
    public synchronized void close() {
        synchronized (closing) {
            Native.free(handle);
            handle = 0;
        }
    }

    private long open() {
        if (handle == 0) {
            throw new IllegalStateException("The program is closed.");
        }
        return handle;
    }

    private String named(String method) {
        String name = method != null ? method : inputs.size() == 1 ? getMethods().get(0) : "forward";
        if (!inputs.containsKey(name)) {
            throw wrong("The program has no method '" + name + "'. Name one of " + inputs.keySet() + ".");
        }
        return name;
    }

    private List<TensorInfo> describe(String method, boolean isOutput) {
        List<TensorInfo> found = new ArrayList<>();
        for (TensorInfo next; (next = Native.describe(handle, Native.encoded(method), isOutput, found.size())) != null;) {
            found.add(next);
        }
        return Collections.unmodifiableList(found);
    }

    private static PumiceException wrong(String message) {
        return new PumiceException(PumiceException.Kind.INPUT, message);
    }
}
