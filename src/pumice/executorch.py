"""Pumice as a delegate of ExecuTorch. Importing this also registers the backend with ExecuTorch's Python runtime."""

from pumice.integrations import requiring

with requiring("pumice.executorch", extra="executorch"):
    from pumice.integrations.executorch import native
    from pumice.integrations.executorch.partitioner import PumicePartitioner

__all__ = ["PumicePartitioner"]

native.register()
