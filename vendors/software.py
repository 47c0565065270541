"""Runs the self-test on drivers that do execute, with subgroups as narrow as a phone's or Intel's."""

import os
import subprocess
import sys
from collections.abc import Sequence

from vendors import packages

DRIVERS = ("swiftshader", "lavapipe-4", "lavapipe-16")


def settings(driver: str) -> dict[str, str]:
    if driver == "swiftshader":  # It has subgroups of 4, and no narrow or 64-bit types.
        return {"VK_DRIVER_FILES": str(packages.SWIFTSHADER.root / "usr/lib/chromium/vk_swiftshader_icd.json")}
    return {"PUMICE_DEVICE": "llvmpipe", "LP_NATIVE_VECTOR_WIDTH": str(32 * int(driver.removeprefix("lavapipe-")))}


def passes_selftest(driver: str, only: Sequence[str]) -> bool:
    command = [sys.executable, "-m", "pumice", "selftest", *(f"--only={part}" for part in only)]
    inherited = {name: value for name, value in os.environ.items() if name != "PUMICE_DEVICE"}
    done = subprocess.run(command, env=inherited | settings(driver), capture_output=True, text=True, check=False)
    report = (done.stdout + done.stderr).strip() if done.returncode else done.stdout.strip().rpartition("\n")[2]
    print(f"{driver}: {report}", flush=True)
    return done.returncode == 0
