"""The few calls Pumice makes into Slang's compiler library, through its COM-style interfaces.

Method slots, structure layouts and enumerators are those of `slang.h`, which only ever appends to them.
"""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, Structure, byref, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any, Self

from pumice.errors import LoweringError

_TARGET_SPIRV = 6
_EMIT_SPIRV_DIRECTLY = 1 << 10
_FLOATING_POINT_PRECISE = 2
_ROW_MAJOR = 1
_STAGE_COMPUTE = 6
_OPTION_DISABLE_WARNING = 22
_OPTION_OPTIMIZATION = 46
_OVERLAPPING_BINDINGS = b"39001"  # Kernels view one binding as several types on purpose.


class _Option(Structure):
    _fields_ = (
        ("name", c_int32),
        ("padding", c_int32),
        ("kind", c_int32),
        ("integers", c_int32 * 2),
        ("string", c_char_p),
        ("second_string", c_char_p),
    )


class _TargetDesc(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("format", c_int32),
        ("profile", c_uint32),
        ("flags", c_uint32),
        ("floating_point_mode", c_uint32),
        ("line_directive_mode", c_uint32),
        ("scalar_layout", c_bool),
        ("options", POINTER(_Option)),
        ("option_count", c_uint32),
    )


class _SessionDesc(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("targets", POINTER(_TargetDesc)),
        ("target_count", c_int64),
        ("flags", c_uint32),
        ("matrix_layout", c_uint32),
        ("search_paths", POINTER(c_char_p)),
        ("search_path_count", c_int64),
        ("macros", c_void_p),
        ("macro_count", c_int64),
        ("file_system", c_void_p),
        ("effect_annotations", c_bool),
        ("glsl_syntax", c_bool),
        ("options", POINTER(_Option)),
        ("option_count", c_uint32),
        ("skip_validation", c_bool),
    )


@functools.cache
def library_path() -> Path:
    """The library in PUMICE_SLANG_DIR, or else in the slangpy wheel, which is too heavy to import."""
    if folder := os.environ.get("PUMICE_SLANG_DIR"):
        advice = "Point PUMICE_SLANG_DIR at the folder that holds it, or unset it to use the slangpy package."
    elif (spec := importlib.util.find_spec("slangpy")) and spec.origin:
        folder, advice = os.path.dirname(spec.origin), "Reinstall the slangpy package."
    else:
        raise LoweringError("Compiling needs the Slang compiler. Run `pip install slangpy`, or set PUMICE_SLANG_DIR.")
    for pattern in ("libslang-compiler.so*", "libslang-compiler*.dylib", "slang-compiler.dll"):
        if found := sorted(Path(folder).glob(pattern)):
            return found[-1]
    raise LoweringError(f"There is no libslang-compiler in {folder}. {advice}")


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library_path()))
    except OSError as error:
        raise LoweringError(f"The Slang compiler does not load: {error}. Reinstall the slangpy package.") from None


def version() -> str:
    build_tag = _library().spGetBuildTagString
    build_tag.restype = c_char_p
    return str(build_tag().decode())


class _Object(c_void_p):
    """A pointer to a reference-counted interface. `with` releases it."""

    def call(self, slot: int, result: Any, *arguments: Any) -> Any:
        """Calls a virtual method. Each argument is a pointer, or a 64-bit integer."""
        table = ctypes.cast(self, POINTER(POINTER(c_void_p)))[0]
        return ctypes.CFUNCTYPE(result, c_void_p, *[c_void_p] * len(arguments))(table[slot])(self, *arguments)

    def contents(self) -> bytes:
        """A blob's bytes."""
        return ctypes.string_at(self.call(3, c_void_p), self.call(4, c_size_t)) if self else b""

    def release(self) -> None:
        if self:
            self.call(2, c_uint32)
            self.value = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class SlangError(Exception):
    """Slang's diagnostics for a source that it rejects."""


@contextmanager
def _result_of(owner: _Object, slot: int, *arguments: Any) -> Iterator[_Object]:
    """Calls a method whose last two parameters receive its result and its diagnostics."""
    with _Object() as result, _Object() as diagnostics:
        if owner.call(slot, c_int32, *arguments, byref(result), byref(diagnostics)) < 0 or not result:
            raise SlangError(diagnostics.contents().decode(errors="replace"))
        yield result


class Session:
    """Compiles for one SPIR-V version. It parses an imported module once, and keeps every source until it is closed."""

    def __init__(self, handle: _Object, folder: Path) -> None:
        self._handle, self._folder = handle, folder
        self.compiled = 0

    def compile(self, source: str) -> bytes:
        self.compiled += 1
        name = f"kernel{self.compiled}".encode()
        path = os.fsencode(self._folder / f"kernel{self.compiled}.slang")  # Imports are first sought beside it.
        with _Object() as diagnostics:  # ISession::loadModuleFromSourceString. The session owns the module.
            module = self._handle.call(20, _Object, name, path, source.encode(), byref(diagnostics))
            if not module:
                raise SlangError(diagnostics.contents().decode(errors="replace"))
        with ExitStack() as stack:
            hold = stack.enter_context
            entry = hold(_result_of(module, 25, b"main", _STAGE_COMPUTE))  # IModule::findAndCheckEntryPoint
            parts = (c_void_p * 2)(module.value, entry.value)
            program = hold(_result_of(self._handle, 6, parts, len(parts)))  # ISession::createCompositeComponentType
            linked = hold(_result_of(program, 10))  # IComponentType::link
            return hold(_result_of(linked, 6, 0, 0)).contents()  # IComponentType::getEntryPointCode

    def close(self) -> None:
        self._handle.release()


class GlobalSession:
    """Slang with its core module loaded. It and its sessions serve one thread at a time."""

    def __init__(self) -> None:
        self._handle = _Object()
        if _library().slang_createGlobalSession(c_int64(0), byref(self._handle)) < 0:
            raise LoweringError(f"The Slang compiler at {library_path()} does not start. Reinstall slangpy.")

    def session(self, spirv_version: tuple[int, int], folders: Sequence[Path]) -> Session:
        profile = "spirv_{}_{}".format(*spirv_version)
        options = (_Option * 2)(
            # Higher levels run spirv-opt, which folds x * 0 and (x + c) - c. Drivers optimize anyway.
            _Option(name=_OPTION_OPTIMIZATION, integers=(0, 0)),
            _Option(name=_OPTION_DISABLE_WARNING, kind=1, string=_OVERLAPPING_BINDINGS),
        )
        target = _TargetDesc(
            size=ctypes.sizeof(_TargetDesc),
            format=_TARGET_SPIRV,
            profile=self._handle.call(4, c_uint32, profile.encode()),  # IGlobalSession::findProfile
            flags=_EMIT_SPIRV_DIRECTLY,
            floating_point_mode=_FLOATING_POINT_PRECISE,
        )
        description = _SessionDesc(
            size=ctypes.sizeof(_SessionDesc),
            targets=ctypes.pointer(target),
            target_count=1,
            matrix_layout=_ROW_MAJOR,
            search_paths=(c_char_p * len(folders))(*map(os.fsencode, folders)),
            search_path_count=len(folders),
            options=options,
            option_count=len(options),
        )
        handle = _Object()  # IGlobalSession::createSession
        if not target.profile or self._handle.call(3, c_int32, byref(description), byref(handle)) < 0:
            raise LoweringError(f"Slang {version()} cannot compile for {profile}. Upgrade slangpy.")
        return Session(handle, folders[0])

    def close(self) -> None:
        self._handle.release()
