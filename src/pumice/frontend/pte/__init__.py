"""ExecuTorch's .pte files as exported programs, without ExecuTorch.

``reader`` and ``blob`` decode the file, and ``structure`` finds its branches and loops. ``link`` and ``inline`` make
each method a ``routine``, ``operators`` says what its steps mean in ATen, and ``export`` traces it.
"""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch.export import ExportedProgram

from pumice.errors import FileFormatError, LoweringError, PumiceWarning
from pumice.frontend.pte.description import Description, MethodDescription, Step, describe_method
from pumice.frontend.pte.export import Rebuilt, export
from pumice.frontend.pte.flat import damaged
from pumice.frontend.pte.link import Linked, link
from pumice.frontend.pte.reader import read_program
from pumice.frontend.pte.storage import Storage

__all__ = ["Description", "MethodDescription", "Step", "describe", "load"]


def load(path: str | os.PathLike[str]) -> dict[str, ExportedProgram]:
    """Rebuild each method, blobs and host operators alike, as one program of ATen operators."""
    file = Path(path)
    with _blaming(str(file)):
        program = read_program(file)
        methods = [method for method in program.methods if not method.is_metadata]
        if not methods:
            raise damaged("it has no method that computes anything")
    storage = Storage(file, program)
    linked, programs = {}, {}
    for method in methods:
        with _blaming(f"{file}, method {method.name!r}"):
            linked[method.name] = link(method, storage)
            programs[method.name] = export(Rebuilt(method, linked[method.name].routine, storage))
    with _blaming(str(file)):
        _report_lost_state(file, linked, storage)
    return programs


def describe(path: str | os.PathLike[str]) -> Description:
    """List the file's own blobs and host calls. This needs no .ptd file, and takes blobs of any backend."""
    with _blaming(os.fspath(path)):
        return Description(tuple(map(describe_method, read_program(Path(path)).methods)))


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (FileFormatError, LoweringError) as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


def _report_lost_state(file: Path, methods: Mapping[str, Linked], storage: Storage) -> None:
    routines = [method.routine for method in methods.values()]
    written = {r.stored[variable] for r in routines for variable in r.updates if variable in r.stored}
    blank = {name for method in methods.values() for name in method.blank_state}
    if unwritten := sorted(blank - written):
        raise damaged(f"a tensor {storage.state_types[unwritten[0]]} is read, but nothing ever writes it")
    if blank:
        warnings.warn(
            f"{file} does not store the initial values of {len(blank)} mutable buffer(s), so they start as zeros. "
            "If that is wrong, export with InitializedMutableBufferPass, or compile the model itself.",
            PumiceWarning,
            stacklevel=3,
        )
    for name, method in methods.items():
        if method.swallowed:
            warnings.warn(
                f"{file}, method {name!r}: a Vulkan blob took in {method.swallowed} mutable buffer(s), and the file "
                "does not say which of its constants they are. As in ExecuTorch, every call starts from their initial "
                "values. To keep state between calls, export with ExecuTorch 1.6 and alias_buffer_mutations=True, or "
                "compile the model itself.",
                PumiceWarning,
                stacklevel=3,
            )
