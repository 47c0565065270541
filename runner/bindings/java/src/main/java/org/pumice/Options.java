package org.pumice;

import java.io.File;

/** How to load a program. Each method gives a changed copy. */
public final class Options {
    final String device;
    final String pipelineCache;

    /** The device that PUMICE_DEVICE names, or else the best one, and no cache. */
    public Options() {
        this(null, null);
    }

    private Options(String device, String pipelineCache) {
        this.device = device;
        this.pipelineCache = pipelineCache;
    }

    /** A device's index, or part of its name. */
    public Options withDevice(String device) {
        return new Options(device, pipelineCache);
    }

    /** A file that keeps the driver's compiled kernels between runs. */
    public Options withPipelineCache(File file) {
        return new Options(device, file.getPath());
    }
}
