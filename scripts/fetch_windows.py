"""Installs Python for Windows from conda-forge, with Pumice's dependencies as Windows wheels, to be run under Wine.

python scripts/fetch_windows.py PREFIX
"""

import asyncio
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
VERSION = "3.11"  # From 3.12 on, the platform module calls what Debian's Wine lacks.
# pip reads markers for the machine that it is on. So these are named, and PyTorch comes without Linux's CUDA.
OTHERS = ["colorama", "filelock", "fsspec", "jinja2", "networkx", "setuptools"]
TESTING = ["hypothesis", "pytest", "pytest-timeout"]


def pip_install(folder: str | Path, *words: str | Path) -> None:
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", folder, *words], check=True
    )


async def install_python(prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [f"python {VERSION}.*"], platforms=["win-64", "noarch"])
    await rattler.install(records, prefix, platform=rattler.Platform("win-64"), show_progress=False)


def main(prefix: Path) -> None:
    with tempfile.TemporaryDirectory() as tools:
        pip_install(tools, "py-rattler")
        sys.path.insert(0, tools)
        asyncio.run(install_python(prefix))
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    windows = ["--platform=win_amd64", f"--python-version={VERSION}", "--only-binary=:all:"]
    windows.append(f"--constraint={ROOT / 'scripts/constraints.txt'}")
    pip_install(
        prefix / "Lib/site-packages", *windows, *OTHERS, *TESTING, *(x for x in needs if not x.startswith("torch"))
    )
    pip_install(prefix / "Lib/site-packages", *windows, "--no-deps", "torch")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
