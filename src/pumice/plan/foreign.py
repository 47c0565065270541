"""What a file that is given as a model really is, whatever its name, and what to do with each kind."""

import stat
import zipfile
from enum import Enum
from pathlib import Path

from pumice.errors import FileFormatError

_COMPILE = "Give it to pumice.compile or `pumice compile`."
_EXPORT = "give the model to pumice.compile, or write a .pt2 file with torch.export.save."


class FileKind(Enum):
    """Each value follows "The file is"."""

    PUMICE = "already compiled. Open it with pumice.load or `pumice run`."
    PT2 = f"a .pt2 archive, which is not compiled yet. {_COMPILE}"
    PTE = f"an ExecuTorch program, which is not compiled yet. {_COMPILE}"
    PTD = "a .ptd file of weights. Give the .pte file that goes with it."
    CHECKPOINT = f"a checkpoint from torch.save, with no graph in it. Load it in Python, and {_EXPORT}"
    TORCHSCRIPT = f"TorchScript, which Pumice does not read. Go back to its Python source, and {_EXPORT}"
    SAFETENSORS = f"plain safetensors, with tensors but no program. If they are weights, load them, and {_EXPORT}"
    GGUF = "a GGUF file. Give it to `pumice chat`, or to pumice.from_pretrained, whose result can be saved."
    ONNX = f"an ONNX model, which Pumice does not read. Go back to its PyTorch source, and {_EXPORT}"
    ARRAYS = "a file of NumPy arrays, not a model. On a command line the model comes first, and then its inputs."
    POINTER = "a Git LFS pointer: run `git lfs pull` to get the file itself."
    FOLDER = "a folder or a device. Name the model's file."
    EMPTY = "empty. Copy or save it again."
    UNKNOWN = "not a .pumice file, nor a .pt2 or .pte file, which are the models that Pumice reads."


_BEGINNINGS = {
    b"version https://git-lfs": FileKind.POINTER,
    b"GGUF": FileKind.GGUF,
    b"\x93NUMPY": FileKind.ARRAYS,
    b"\x80\x02\x8a\x0a": FileKind.CHECKPOINT,  # As torch.save wrote them before they were archives.
}
_MEMBERS = {
    "archive_format": FileKind.PT2,
    "serialized_exported_program.json": FileKind.PT2,
    "constants.pkl": FileKind.TORCHSCRIPT,
    "data.pkl": FileKind.CHECKPOINT,
    ".npy": FileKind.ARRAYS,
}
# For a file whose content says nothing: ONNX has no mark, and the readers of the others say what is damaged.
_SUFFIXES = {".pumice": FileKind.PUMICE, ".pt2": FileKind.PT2, ".pte": FileKind.PTE, ".onnx": FileKind.ONNX}


def kind_of(path: Path) -> FileKind:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return FileKind.FOLDER
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise FileFormatError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    return _by_content(path, head) or _SUFFIXES.get(path.suffix.lower(), FileKind.UNKNOWN)


def _by_content(path: Path, head: bytes) -> FileKind | None:
    if not head:
        return FileKind.EMPTY
    if b'"format":"pumice"' in head or b'"plan.0"' in head:
        return FileKind.PUMICE
    if head.startswith(b"PK\x03\x04"):
        return _archive_kind(path)
    if head[4:6] in (b"ET", b"FT") and head[6:8].isdigit():
        return FileKind.PTE if head[4:6] == b"ET" else FileKind.PTD
    if head[8:10] == b'{"':
        return FileKind.SAFETENSORS
    return next((kind for beginning, kind in _BEGINNINGS.items() if head.startswith(beginning)), None)


def _archive_kind(path: Path) -> FileKind | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise FileFormatError(
            f"{path} is a zip archive, such as a .pt2 file, that is cut short or damaged. Copy or save it again."
        ) from None
    return next((kind for ending, kind in _MEMBERS.items() if any(x.endswith(ending) for x in names)), None)


def require_kind(path: Path, *wanted: FileKind) -> FileKind:
    if (kind := kind_of(path)) not in wanted:
        raise FileFormatError(f"{path} is {kind.value}")
    return kind
