"""Pumice as a delegate of ExecuTorch. Importing this also registers the backend with ExecuTorch's Python runtime."""

try:
    from pumice.integrations.executorch import native
    from pumice.integrations.executorch.partitioner import PumicePartitioner
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"pumice.executorch needs {error.name}. Run `pip install executorch==1.5.1 cmake`: they are the extra "
        "pumice[executorch].",
        name=error.name,
    ) from error

__all__ = ["PumicePartitioner"]

native.register()
