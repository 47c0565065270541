"""Runs the self-test on drivers that do execute, with subgroups as narrow as a phone's or Intel's."""

import os
import subprocess
import sys
from collections.abc import Sequence

from vendors import packages

WIDTHS = {"swiftshader": 4, "lavapipe-4": 4, "lavapipe-16": 16}
"""Of each driver's subgroups. SwiftShader also has no narrow or 64-bit types."""


def _settings(driver: str) -> dict[str, str]:
    if driver == "swiftshader":
        manifest = packages.SWIFTSHADER.root / "usr/lib/chromium/vk_swiftshader_icd.json"
        return {"PUMICE_DEVICE": "SwiftShader", "VK_DRIVER_FILES": str(manifest)}
    return {"PUMICE_DEVICE": "llvmpipe", "LP_NATIVE_VECTOR_WIDTH": str(32 * WIDTHS[driver])}


def passes_selftest(driver: str, only: Sequence[str]) -> bool:
    command = [sys.executable, "-m", "pumice", "selftest", *(f"--only={part}" for part in only)]
    done = subprocess.run(command, env=os.environ | _settings(driver), capture_output=True, text=True, check=False)
    if done.returncode:
        verdict, passed = (done.stdout + done.stderr).strip(), False
    elif f" {WIDTHS[driver]} in a subgroup" not in done.stdout:
        verdict, passed = f"its subgroups are not {WIDTHS[driver]} wide.\n{done.stdout}", False
    else:
        verdict, passed = done.stdout.strip().rpartition("\n")[2], True
    print(f"{driver}: {verdict}", flush=True)
    return passed
