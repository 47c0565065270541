"""The installed library, under a program of its own: host/host.c."""

import re
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim

import pumice
from pumice.plan.container import write_bundle
from pumice.plan.dtypes import DType
from pumice.plan.model import HostValue, Origin, Segment, Space, Variable, While
from tests.runner.conftest import SOURCE, Runner, build, output_of
from tests.runner.platforms import NATIVE, PLATFORM
from tests.runtime import plans
from tests.support import require

HOST = SOURCE.parent / "tests/runner/host"
SCENARIOS = ("loading", "names", "buffers", "background", "state")


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x, h, calls):
        calls.add_(1)
        self.total.add_(x.sum(0))
        return {"hidden": h + 2 * x, "same": x, "parts": [x + 1, self.total.clone()]}, x.shape[0]


def counter():
    """With a method that adds to the state for ever, and two named parts in that."""
    x, more = plans.read(Space.INPUT, size=32), HostValue("more", DType.I32, (), number=True)
    step = plans.dispatch(plans.ACCUMULATE, x, plans.write(Space.STATE, size=32), n=8)
    again = plans.dispatch(plans.ADD, x, x, plans.write(Space.OUTPUT, size=4), n=1)
    loop = While(1, (Segment((0,), (2,), (), (step, again)),), 2, Origin("while_loop"))
    once = plans.accumulate()
    endless = replace(once, name="endless", values=(*once.values, more), stages=(loop, *once.stages))
    bundle = plans.bundle(plans.accumulate(), plans.accumulate_then_look_up(segments=2), endless)
    parts = ('t"ail é', DType.U8, (15,), 0, 16), ("head", DType.F32, (1, 2), 0, 0)
    return plans.with_plan(bundle, variables=tuple(Variable(*part) for part in parts))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("hôte 主"), {0: Dim("rows", max=8)}
    example, sizes = (torch.ones(2, 2), torch.ones(2, 2), torch.ones(1)), (rows, rows, None)
    pumice.compile(Cell().eval(), example, dynamic_shapes=sizes, targets=["android"]).save(folder / "cell.pumice")
    write_bundle(counter(), folder / "counter.pumice")
    (folder / "archive").write_bytes(b"a" * 70001 + (folder / "counter.pumice").read_bytes() + b"z" * 13)
    return folder


def installed(tool):
    """And then moved."""
    output_of("cmake", "--install", tool.parent, "--prefix", tool.parent / "first")
    return (tool.parent / "first").rename(tool.parent / "prefix")


def built_with_cmake(prefix, *options):
    output_of("cmake", "-S", HOST, "-B", prefix / "host", f"-DCMAKE_PREFIX_PATH={prefix}", *PLATFORM.options, *options)
    output_of("cmake", "--build", prefix / "host")
    return prefix / f"host/host{PLATFORM.suffix}"


def built_with_pkg_config(prefix, *options):
    require(shutil.which("pkg-config"), "pkg-config", needs_root=True)
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", next(prefix.rglob("pumice.pc"))))
    output_of(PLATFORM.compiler, HOST / "host.c", *flags, *options, "-o", host := prefix / f"bin/host{PLATFORM.suffix}")
    return host


@pytest.fixture(scope="module")
def hosts(executable):
    prefix, flag = installed(executable), "-fsanitize=address,undefined" if NATIVE else "-O1"
    return built_with_cmake(prefix, f"-DCMAKE_C_FLAGS={flag}"), built_with_pkg_config(prefix, flag)


def passes(host, folder, *scenarios, **environment):
    run = Runner(host, folder)
    run.environment |= environment
    assert run.start(*scenarios).printed.splitlines() == [f"{scenario} passed" for scenario in scenarios]


@pytest.mark.parametrize("staged", [False, True])
def test_a_host_linked_to_the_static_library(hosts, folder, staged):
    passes(hosts[staged], folder, *SCENARIOS, **({"PUMICE_STAGE_ALL": "1"} if staged else {}))
    assert (folder / "état 状態").exists()


def test_the_shared_library_exports_the_header_and_no_more(tmp_path, folder):
    prefix = installed(build(tmp_path, "-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=None", *PLATFORM.options))
    if PLATFORM.name == "windows":
        listing = output_of("x86_64-w64-mingw32-objdump", "-p", prefix / "bin/libpumice.dll")
        exported = re.findall(r"\t\[ *\d+\] (\w+)$", listing, re.MULTILINE)
        assert set(re.findall(r"DLL Name: (\w+)", listing)) <= {"KERNEL32", "msvcrt", "SHELL32"}
        host = built_with_pkg_config(prefix)
    else:
        library = next(prefix.rglob("libpumice.so"))
        exported = re.findall(r" [A-Z] (\w+)", output_of("nm", "--dynamic", "--defined-only", library))
        host = built_with_cmake(prefix)
    assert sorted(exported) == sorted(re.findall(r"(pumice_\w+)\(", (prefix / "include/pumice.h").read_text()))
    passes(host, folder, "names")
    assert "usage" in Runner(prefix / f"bin/pumice-run{PLATFORM.suffix}", folder).start("--help").printed
