"""Installs Mesa's software driver, the Vulkan loader and the checking tools from conda-forge, without root.

python scripts/fetch_vulkan.py PREFIX
"""

import asyncio
import shutil
import subprocess
import sys

PACKAGES = [
    "mesa-lavapipe=26.2",
    "libvulkan-loader",
    "libvulkan-headers",
    "vulkan-validation-layers=1.4.341",
    "spirv-tools",
]


async def install_with_rattler(prefix: str) -> None:
    """conda's package manager as a Python library, for machines that have no micromamba."""
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "py-rattler"], check=True)
    import rattler

    specs = [package.replace("=", " ") + ".*" * ("=" in package) for package in PACKAGES]
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


def main(prefix: str) -> None:
    if micromamba := shutil.which("micromamba"):
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix", prefix]
        subprocess.run([micromamba, "create", *options, *PACKAGES], check=True)
    else:
        asyncio.run(install_with_rattler(prefix))


if __name__ == "__main__":
    main(*sys.argv[1:])
