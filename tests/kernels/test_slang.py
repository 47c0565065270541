import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pumice import cache
from pumice.errors import LoweringError
from pumice.kernels.toolchain import libslang, slang, spirv
from pumice.plan.target import Feature


def shader(body, declarations=""):
    return f"""
        [[vk::binding(0)]] RWStructuredBuffer<float> x;
        {declarations}
        [numthreads(32, 1, 1)] void main(uint i: SV_GroupIndex) {{ {body} }}"""


def compiled(body, declarations="", version=(1, 3)):
    return slang.compile_all([shader(body, declarations)], version)[0]


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The sources that reach Slang, with an empty cache."""
    seen, compile_source = [], libslang.Session.compile
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(libslang.Session, "compile", lambda self, s: seen.append(s) or compile_source(self, s))
    return seen


MATRIX = "linalg::CoopMat<float, MemoryScope.{}, 16, 16, linalg::CoopMatMatrixUse.MatrixAccumulator>(1)"


@pytest.mark.parametrize(
    ("body", "declarations", "version", "features"),
    [
        ("x[i] = y[i].w;", "[[vk::binding(0)]] StructuredBuffer<float4> y;", (1, 3), []),
        ("x[i] = y[i];", "[[vk::binding(1)]] StructuredBuffer<half> y;", (1, 3), ["FLOAT16", "STORAGE16"]),
        ("x[i] = y[i];", "[[vk::binding(1)]] StructuredBuffer<uint8_t> y;", (1, 3), ["INT8", "STORAGE8"]),
        ("x[i] = float(int64_t(x[0]) << 40);", "", (1, 3), ["INT64"]),
        ("x[i] = WaveActiveSum(x[i]);", "", (1, 3), ["SUBGROUP_OPS"]),
        (
            MATRIX.format("Subgroup") + ".Store<linalg::CoopMatMatrixLayout.RowMajor>(x, 0, 16);",
            "",
            (1, 6),
            ["MATRIX", "MEMORY_MODEL"],
        ),
        (
            MATRIX.format("Workgroup") + ".Store(x, 0, linalg::TensorLayout<2>().Dimension(16, 16));",
            "",
            (1, 6),
            ["MATRIX", "MATRIX2", "MEMORY_MODEL"],
        ),
    ],
)
def test_features_are_read_from_the_module(body, declarations, version, features):
    assert spirv.required_features(compiled(body, declarations, version)) == {Feature[name] for name in features}


@pytest.mark.parametrize(
    ("declarations", "use", "size"),
    [
        ("", "0", 0),
        ("groupshared float a[7][3];", "a[i][0]", 84),
        ("groupshared float3 a[2];", "a[i].x", 32),
        ("struct S { float4 v; int n; }; groupshared S a[2]; groupshared half b[4];", "a[i].n + b[i]", 72),
    ],
)
def test_shared_bytes(declarations, use, size):
    assert size <= spirv.shared_bytes(compiled(f"x[i] = {use};", declarations)) <= size + 8 * ("half" in declarations)


@pytest.mark.parametrize(
    "value",
    [
        "math::exact_mul(math::exact_sub(math::exact_add(x[i], 1e9), 1e9), 0.0)",
        "float(((double(x[i]) + 1e9L) - 1e9L) * 0.0L)",
    ],
)
def test_exact_arithmetic_is_kept_as_written_and_marked(value):
    code = list(spirv.instructions(compiled(f"x[i] = {value};", "import math;")))
    arithmetic = [(op, operands[1]) for op, operands in code if op in (129, 131, 133, 136)]
    assert [op for op, _ in arithmetic] == [129, 131, 133]
    assert all((spirv.Op.DECORATE, (result, 42)) in code for _, result in arithmetic)


def test_preserving_special_values_needs_float_controls_and_is_done_once():
    module = spirv.preserve_special_values(compiled("x[i] = 1;"))
    assert spirv.required_features(module) == {Feature.FLOAT_CONTROLS}
    assert spirv.preserve_special_values(module) == module


def test_an_error_carries_the_diagnostics_and_leaves_the_compiler_usable():
    with pytest.raises(LoweringError, match="undefined identifier 'nowhere'"):
        compiled("x[i] = nowhere;")
    assert compiled("x[i] = 2;")


def test_each_source_is_compiled_once(compiles):
    sources = [shader(f"x[i] = {n % 17};") for n in range(34)]  # Enough for two threads and a second session.
    modules = slang.compile_all(sources, (1, 3))
    assert modules[:17] == modules[17:] and len(set(modules)) == len(compiles) == 17
    assert slang.compile_all(sources, (1, 3)) == modules and len(compiles) == 17
    assert slang.compile_all(sources[:1], (1, 5)) != modules[:1]


def test_no_two_files_share_a_name():
    names = [path.name for folder in slang.FOLDERS for path in folder.glob("*.slang")]
    assert "math.slang" in names and len(set(names)) == len(names)


def test_the_key_covers_imported_files(compiles, monkeypatch, tmp_path):
    monkeypatch.setattr(slang, "FOLDERS", [*slang.FOLDERS, tmp_path])
    monkeypatch.setattr(slang, "_idle", [])
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/outer.slang").write_text("A file in the working directory must not be imported.")
    monkeypatch.chdir(tmp_path / "elsewhere")
    (tmp_path / "outer.slang").write_text('#include "inner.slang"\npublic float f() { return VALUE; }')
    modules = set()
    for value in (1, 2):
        (tmp_path / "inner.slang").write_text(f"#define VALUE {value}\n")
        modules.add(compiled("x[i] = f();", "import outer;"))
    slang._idle.pop().close()
    assert len(modules) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-4], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]])
def test_a_damaged_cache_changes_nothing(compiles, damage):
    module = compiled("x[i] = 3;")
    (entry,) = (cache.folder() / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiled("x[i] = 3;") == module and len(compiles) == 2


def test_an_unusable_or_full_cache_changes_nothing(compiles, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    module = compiled("x[i] = 4;")
    monkeypatch.setattr(os, "replace", full)
    cache.write("full", "entry", b"data")
    assert not list((cache.folder() / "full").iterdir())
    monkeypatch.setenv("PUMICE_CACHE_DIR", __file__)
    assert compiled("x[i] = 4;") == module


def test_writers_that_share_an_entry_never_tear_it(compiles):
    values = [bytes([n]) * 100_000 for n in range(40)]

    def write_and_read(value):
        cache.write("shared", "entry", value)
        return cache.read("shared", "entry")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, values)) <= set(values)


def test_a_missing_library_says_where_it_looked(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_SLANG_DIR", str(tmp_path))
    with pytest.raises(LoweringError, match="no libslang-compiler in .*PUMICE_SLANG_DIR"):
        libslang.library_path.__wrapped__()


def test_barriers_order_shared_memory_under_the_vulkan_memory_model():
    store = f"{MATRIX.format('Subgroup')}.Store<linalg::CoopMatMatrixLayout.RowMajor>(tile, 0, 16);"
    body = f"{store} GroupMemoryBarrierWithGroupSync(); x[i] = tile[i];"
    code = list(spirv.instructions(compiled(body, "groupshared float tile[256];", (1, 6))))
    non_private, load, store_matrix = 0x20, 61, 4458
    assert [operands[4] & non_private for op, operands in code if op == store_matrix] == [non_private]
    assert sum(len(operands) > 3 and bool(operands[3] & non_private) for op, operands in code if op == load) == 1
