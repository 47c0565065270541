"""What the runner's tests build it for. scripts/test-windows and scripts/test-arm set PUMICE_TEST_PLATFORM."""

import os
from dataclasses import dataclass, field

from vendors import packages


@dataclass(frozen=True)
class Platform:
    name: str = "native"
    compiler: str = "cc"
    system: str | None = None
    suffix: str = ""
    launcher: tuple = ()
    environment: dict = field(default_factory=dict)
    same_driver: bool = True  # As this process has, so that the bits are the same.

    @property
    def options(self):
        return [f"-DCMAKE_SYSTEM_NAME={self.system}", f"-DCMAKE_C_COMPILER={self.compiler}"] if self.system else []


def _arm():
    """With Debian's arm64 lavapipe, and none of this machine's libraries or layers."""
    root = packages.MESA_ARM.root
    libraries = root / "usr/lib/aarch64-linux-gnu"
    launcher = packages.QEMU.root / "usr/bin/qemu-aarch64-static", libraries / "ld-linux-aarch64.so.1"
    environment = {
        "LD_LIBRARY_PATH": str(libraries),
        "VK_DRIVER_FILES": str(root / "usr/share/vulkan/icd.d/lvp_icd.json"),
        "VK_LOADER_LAYERS_DISABLE": "~all~",
        "VK_INSTANCE_LAYERS": "",
        "PUMICE_DEVICE": "llvmpipe",
        "QEMU_CPU": "cortex-a76",  # A phone's. The default has pointer authentication, which is slow to emulate.
    }
    return Platform("arm", "aarch64-linux-gnu-gcc", "Linux", "", launcher, environment, same_driver=False)


def _windows():
    return Platform("windows", "x86_64-w64-mingw32-gcc", "Windows", ".exe", ("wine",))


PLATFORM = {"": Platform, "arm": _arm, "windows": _windows}[os.environ.get("PUMICE_TEST_PLATFORM", "")]()
NATIVE = PLATFORM.name == "native"
