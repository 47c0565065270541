"""Launches as a plan's kernels. What a kernel needs of a device is read from its SPIR-V, so there is one truth."""

from collections.abc import Sequence

import numpy as np

from pumice.errors import LoweringError
from pumice.kernels.launch import Launch
from pumice.kernels.toolchain import spirv
from pumice.kernels.toolchain.matrix_needs import matrix_shapes
from pumice.kernels.toolchain.slang import Queue, compile_all
from pumice.plan import model
from pumice.plan.target import Feature, Target


def spirv_version(target: Target) -> tuple[int, int]:
    """The oldest version serves all but NVIDIA's second matrix extension."""
    return (1, 6) if target.has(Feature.MATRIX2) else (1, 3)


def compile_kernels(
    launches: Sequence[Launch], target: Target, blobs: dict[str, model.Blob], queue: Queue | None = None
) -> tuple[model.Kernel, ...]:
    """A `queue` may have begun on them."""
    version, sources = spirv_version(target), [x.source for x in launches]
    vulkan = (1, 3) if version > (1, 3) else (1, 1)
    modules, kernels = queue.modules(sources) if queue else compile_all(sources, version), []
    for launch, module in zip(launches, modules, strict=True):
        if target.has(Feature.FLOAT_CONTROLS):
            module = spirv.preserve_special_values(module, in_doubles=target.has(Feature.FLOAT64_CONTROLS))
        features, shared = spirv.required_features(module), spirv.shared_bytes(module)
        if missing := sorted(feature.value for feature in features - target.features):
            raise LoweringError(
                f"a {launch.name} kernel needs {', '.join(missing)}, which {target.name} does not have."
            )
        if shared > target.limits.shared_bytes:
            raise LoweringError(f"a {launch.name} kernel needs more shared memory than {target.name} has.")
        kernel = model.Kernel(
            name=launch.name,
            spirv=_add_blob(blobs, module),
            source=_add_blob(blobs, launch.source.encode()),
            bindings=len(launch.bindings),
            constants=len(launch.constants),
            invocations=launch.invocations,
            shared_bytes=shared,
            features=features,
            subgroup_size=launch.subgroup_size,
            sampled_images=tuple(i for i, x in enumerate(launch.bindings) if x.image and not x.writes),
            storage_images=tuple(i for i, x in enumerate(launch.bindings) if x.image and x.writes),
            matrix_shapes=matrix_shapes(module, target.matrix_shapes),
            vulkan=vulkan,
        )
        kernels.append(kernel)
    return tuple(kernels)


def _add_blob(blobs: dict[str, model.Blob], data: bytes) -> str:
    blob = np.frombuffer(data, np.uint8)
    blobs[name := model.blob_name(blob)] = blob
    return name
