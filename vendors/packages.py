"""Debian's packages, unpacked under `.env/vendors`. Nothing is installed, and apt's own state is left alone."""

import functools
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pumice import cache

HERE = Path(__file__).resolve().parent
FOLDER = HERE.parent / ".env" / "vendors"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_MESA_SUITES = ("trixie", "trixie-backports")  # The first with Mesa's shims, which stand in for a kernel driver.


@dataclass(frozen=True)
class Tree:
    """Packages in a folder of their own. Without suites they come from the machine's, and run on its libraries."""

    name: str
    packages: tuple[str, ...]
    suites: tuple[str, ...] = ()
    architecture: str = "amd64"

    @functools.cached_property
    def root(self) -> Path:
        folder = FOLDER / self.name
        stamp = folder / cache.key(repr(self))
        if not stamp.exists():
            print(f"Fetching {', '.join(self.packages)} into {folder} ...", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            for archive in self._download(folder / "apt"):
                _run("dpkg-deb", "--extract", archive, folder)
            shutil.rmtree(folder / "apt")
            stamp.touch()
        return folder

    def _download(self, state: Path) -> list[Path]:
        own = platform.freedesktop_os_release()["VERSION_CODENAME"]
        for part in ("lists/partial", "archives/partial", "empty"):
            (state / part).mkdir(parents=True)
        (state / "status").touch()
        sources = (f"deb [signed-by={_KEYRING}] {_mirror(own)} {suite} main\n" for suite in self.suites or (own,))
        (state / "sources.list").write_text("".join(sources))
        (state / "apt.conf").write_text(
            f'Dir::State "{state}"; Dir::State::status "{state}/status"; Dir::Cache "{state}";\n'
            f'Dir::Etc::SourceList "{state}/sources.list"; Dir::Etc::SourceParts "{state}/empty";\n'
            f'#clear APT::Architectures; #clear APT::Update;\nAPT::Architecture "{self.architecture}";\n'
            'Acquire::Languages "none"; APT::Install-Recommends "false";\n'
        )
        apt = ("apt-get", "--config-file", state / "apt.conf", "--quiet=2")
        _run(*apt, "update", "--error-on=any")
        if self.suites:
            _run(*apt, "install", "--download-only", "--target-release", self.suites[-1], *self.packages)
        else:
            _run(*apt, "download", *self.packages, folder=state / "archives")
        return sorted((state / "archives").glob("*.deb"))


MESA = Tree("mesa", ("mesa-vulkan-drivers", "mesa-drm-shim", "libdrm-dev"), _MESA_SUITES)
MESA_ARM = Tree("mesa-arm64", ("mesa-vulkan-drivers", "mesa-drm-shim", "python3-numpy"), _MESA_SUITES, "arm64")
QEMU = Tree("qemu", ("qemu-user-static",))
SWIFTSHADER = Tree("swiftshader", ("chromium-common",))


def intel_shim() -> Path:
    source, headers = HERE / "intel_shim.c", MESA.root / "usr/include"
    library = MESA.root / f"intel-shim-{cache.key(source.read_bytes())[:12]}.so"
    if not library.exists():
        flags = ("-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-idirafter", headers, "-I", headers / "libdrm")
        _run("cc", *flags, source, "-o", library)
    return library


def _mirror(suite: str) -> str:
    """Where the machine gets Debian's own packages."""
    wanted = (f"Release: {suite}", "Component: main", "Identifier: Packages")
    found = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)", *wanted).split()
    if not found:
        sys.exit(f"apt has no source for Debian's {suite} main, from which the drivers are fetched.")
    return found[0]


def _run(*command: str | Path, folder: Path | None = None) -> str:
    if not shutil.which(command[0]):
        sys.exit(f"There is no {command[0]}. This takes Debian on x86-64, with a C compiler.")
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout
