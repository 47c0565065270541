package org.pumice;

/** A file, a call or the device has failed. The message names the cause, and what to do. */
public final class PumiceException extends RuntimeException {
    private static final long serialVersionUID = 1;

    /** What is at fault. */
    public enum Kind {
        // In the order of pumice_status.
        /** The call does not fit the program, which stays usable, with its state as it was. */
        INPUT,
        /** The file is missing, damaged, foreign or too new. */
        FILE,
        /** There is no suitable device, it failed, or memory ran out. */
        DEVICE,
        /** The method has host operators, which need the Python runtime. */
        UNSUPPORTED,
        /** By {@link Program#interrupt}. The state is as it was. */
        INTERRUPTED
    }

    private final Kind kind;

    PumiceException(Kind kind, String message) {
        super(message);
        this.kind = kind;
    }

    public Kind getKind() {
        return kind;
    }
}
