"""Holds the two runtimes together: a program's calls are made in C too, from its file, and must give the same bits.

That is done for every program with several stages, and for a sample of the others. With PUMICE_TEST_IN_C=all it is
done for each that C can run.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from pumice.errors import FileFormatError
from pumice.plan.dtypes import DType
from pumice.plan.model import HostCall, leaves
from pumice.runtime.arrays import STORAGE, as_tensor, to_storage

ROOT = Path(__file__).parent.parent
ONE_IN = 24
OK, INPUT_ERROR, INTERRUPTED = 0, 1, 5


class Tensor(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.c_int64 * 64),
        ("data", ctypes.c_void_p),
    )


class Error(ctypes.Structure):
    _fields_ = ("status", ctypes.c_int), ("message", ctypes.c_char * 1024)


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error.message.decode())
        self.status = error.status


@functools.cache
def library():
    """None without the tools to build it. Workers and later runs share one build, which CMake keeps up to date."""
    if not (shutil.which("cmake") and shutil.which("cc") and Path("/usr/include/vulkan").exists()):
        return None
    import fcntl  # Windows has none, and has returned by now.

    (folder := ROOT / ".env/twin").mkdir(parents=True, exist_ok=True)
    configure = "-S", ROOT / "runner", "-B", folder, "-DPUMICE_SHARED=ON", "-DCMAKE_BUILD_TYPE=Debug"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for words in (configure, ("--build", folder, "--target", "pumice")):
            done = subprocess.run(["cmake", *words], capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stdout + done.stderr
        found = ctypes.CDLL(next(path for path in folder.glob("libpumice.*") if path.suffix in (".so", ".dylib")))
    found.pumice_dtype_name.restype = ctypes.c_char_p
    return found


class Twin:
    """A program as C has it."""

    def __init__(self, program):
        self._c, self._handle, error = library(), ctypes.c_void_p(), Error()
        self._dtypes = [DType(self._c.pumice_dtype_name(number).decode()) for number in range(len(DType))]
        options = (ctypes.c_char_p * 16)(program.device.name.encode())
        with tempfile.TemporaryDirectory() as folder:
            program.save(path := Path(folder, "twin.pumice"))
            if self._c.pumice_load(bytes(path), options, ctypes.byref(self._handle), ctypes.byref(error)):
                raise Refused(error)

    def run(self, arrays, dtypes):
        """The arrays that the model mutates are changed."""
        inputs = (Tensor * len(arrays))(
            *(
                Tensor(self._dtypes.index(dtype), x.ndim, x.shape, x.ctypes.data)
                for x, dtype in zip(arrays, dtypes, strict=True)
            )
        )
        outputs, count, error = ctypes.POINTER(Tensor)(), ctypes.c_size_t(), Error()
        places = map(ctypes.byref, (outputs, count, error))
        if self._c.pumice_run(self._handle, None, inputs, ctypes.c_size_t(len(arrays)), *places):
            raise Refused(error)
        return [self._array(tensor) for tensor in outputs[: count.value]]

    def _array(self, tensor):
        array = np.empty(tensor.shape[: tensor.rank], STORAGE[self._dtypes[tensor.dtype]])
        ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
        return array

    def interrupt(self):
        self._c.pumice_interrupt(self._handle)

    def close(self):
        self._c.pumice_free(self._handle)


def _is_wanted(program):
    methods = program.plan.all_methods
    stages = [stage for method in methods for stage in leaves(method.stages)]
    if any(isinstance(x, HostCall) for x in stages) or any(x.strides for each in methods for x in each.values):
        return False
    drawn = zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").encode()) % ONE_IN == 0
    return os.environ.get("PUMICE_TEST_IN_C") == "all" or len(stages) > len(methods) or drawn


def _bits(value, spec):
    if spec.number:
        with np.errstate(over="ignore"):
            return np.array(value, STORAGE[spec.dtype])
    if spec.dtype is DType.BF16 and isinstance(value, np.ndarray):
        value = torch.from_numpy(value).bfloat16()
    return np.array(to_storage(as_tensor(value, spec.name), spec.dtype, spec.name), order="C")


@contextlib.contextmanager
def shadowed(program):
    """For a program that has not been called yet."""
    twin = None
    if _is_wanted(program) and library():
        with contextlib.suppress(FileFormatError):  # Such as for arguments of a class of their own.
            twin = Twin(program)
    if twin is None:
        yield
        return
    runner = program.method().runner
    method, run = runner.method, runner.run
    inputs, outputs = ([method.values[index] for index in each] for each in (method.inputs, method.outputs))

    def run_both(given):
        arrays = list(map(_bits, given, inputs))
        results = run(given)
        found = [*twin.run(arrays, [spec.dtype for spec in inputs]), *arrays]
        for ours, theirs, spec in zip((*results, *given), found, (*outputs, *inputs), strict=True):
            wanted = _bits(ours, spec)
            assert (theirs.shape, theirs.tobytes()) == (wanted.shape, wanted.tobytes()), f"C differs in {spec.name}"
        return results

    with contextlib.closing(twin), mock.patch.object(runner, "run", run_both):
        yield
