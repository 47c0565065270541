"""The ExecuTorch delegate: which operators it claims, how it compiles them, and its backend for the runtime."""
