"""The GPUs that Mesa's drivers can be made to see, and how to start Python on each."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pumice
from vendors import packages


@dataclass(frozen=True)
class Chip:
    title: str
    driver: str
    shim: str
    settings: Mapping[str, str] = field(default_factory=dict)
    cores: int | None = None  # Where the shim makes up a number.
    emulated: bool = False  # Debian builds the driver only for Arm.

    def python(self) -> tuple[list[str | Path], dict[str, str]]:
        """A command and its environment. These drivers need a newer C library, so their own loader starts it."""
        root = (packages.MESA_ARM if self.emulated else packages.MESA).root
        libraries = root / "usr/lib" / ("aarch64-linux-gnu" if self.emulated else "x86_64-linux-gnu")
        shim = packages.intel_shim() if self.shim == "intel" else libraries / f"lib{self.shim}_noop_drm_shim.so"
        path = f"{libraries}:{libraries}/blas:{libraries}/lapack"
        loader: list[str | Path] = [next(libraries.glob("ld-linux-*")), "--library-path", path, "--preload", shim]
        if self.emulated:
            command = [packages.QEMU.root / "usr/bin/qemu-aarch64-static", *loader, root / "usr/bin/python3"]
        else:
            command = [*loader, sys.executable]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("VK_", "PUMICE_"))}
        return command, inherited | dict(
            self.settings,
            PYTHONPATH=f"{packages.HERE.parent}:{Path(pumice.__file__).parent.parent}",
            VK_DRIVER_FILES=str(root / f"usr/share/vulkan/icd.d/{self.driver}_icd.json"),
            VK_LOADER_LAYERS_DISABLE="~implicit~",
            MESA_SHADER_CACHE_DISABLE="true",
            OPENBLAS_NUM_THREADS="1",
        )


CHIPS = {
    "rdna3": Chip("Radeon RX 7900 XTX", "radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi31"}),
    "rdna4": Chip("Radeon RX 9070 XT", "radeon", "amdgpu", {"AMDGPU_GPU_ID": "gfx1201"}),
    "polaris": Chip("Radeon RX 580", "radeon", "amdgpu", {"AMDGPU_GPU_ID": "polaris10"}),
    "iris-xe": Chip("Iris Xe", "intel", "intel", {"INTEL_SHIM_DEVICE": "9a49"}),
    "b580": Chip("Arc B580", "intel", "intel", {"INTEL_SHIM_DEVICE": "e20b", "INTEL_SHIM_DISCRETE": "1"}),
    "adreno": Chip("Adreno 740", "freedreno", "freedreno", {"FD_GPU_ID": "740"}),
    "m1": Chip("Apple M1", "asahi", "asahi"),
    "nvk": Chip("GeForce RTX 3090, NVK", "nouveau", "nouveau", {"NOUVEAU_CHIPSET": "172"}, cores=82),
    "mali": Chip("Mali-G610", "panfrost", "panfrost", {"PAN_GPU_ID": "a867"}, cores=4, emulated=True),
}
