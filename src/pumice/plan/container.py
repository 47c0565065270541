"""The `.pumice` file: safetensors, with the plans in its metadata. docs/file-format.md describes it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pumice.errors import FileFormatError
from pumice.plan.codec import MAX_DEPTH, from_json, nesting_depth, parse_json, to_json
from pumice.plan.files import replacing
from pumice.plan.foreign import FileKind, require_kind
from pumice.plan.mapping import CHECKSUM, OPENING, MappedBlobs, checksum_of, let_go_of
from pumice.plan.model import Blob, Bundle, HostCall, Plan, leaves
from pumice.plan.operators import is_allowed
from pumice.plan.streams import Streamed, pieces_of
from pumice.plan.tree import Kind, Tree
from pumice.plan.validation import validate

VERSION = 2  # It only adds fields to version 1, with defaults, so one reader serves both.
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.

_BEFORE_VERSION = b'","version":"'
_AGAIN = "Copy or download it again, or compile the model again."


def write_bundle(bundle: Bundle, path: str | os.PathLike[str]) -> None:
    destination = Path(os.path.realpath(path))  # Through a link, to the file that it names.
    let_go_of(destination)
    blobs = {name: bundle.blobs[name] for name in sorted(bundle.blobs)}
    for plan in bundle.plans:
        _check_savable(plan, blobs)
    metadata = {"format": "pumice", "checksum": "0" * 8, "version": str(VERSION), "plans": str(len(bundle.plans))}
    metadata |= {f"plan.{number}": to_json(plan) for number, plan in enumerate(bundle.plans)}
    table: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, blob in blobs.items():
        table[name] = {"dtype": "U8", "shape": [blob.size], "data_offsets": [offset, offset + blob.size]}
        offset += blob.size
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES or any(nesting_depth(plan.encode()) > MAX_DEPTH for plan in metadata.values()):
        raise FileFormatError(
            f"This program cannot be saved: its plans pass {MAX_HEADER_BYTES:,} bytes, or nest more than {MAX_DEPTH} "
            "deep. Compile it for fewer targets, or with fewer dynamic sizes or flatter arguments."
        )
    header = bytearray(len(text).to_bytes(8, "little") + text)
    try:
        with replacing(destination) as file:
            file.write(header)
            checksum = checksum_of(header, _written(file, blobs.values()))
            file.seek(CHECKSUM.start)
            file.write(checksum)
    except OSError as error:
        raise FileFormatError(
            f"Cannot write {os.fspath(path)}: {error.strerror or error}. A file that was there is unchanged."
        ) from error


def _written(file: BinaryIO, blobs: Iterable[Blob | Streamed]) -> Iterator[memoryview]:
    for blob in blobs:
        for piece in pieces_of(blob):
            file.write(data := np.ascontiguousarray(piece).data)
            yield data


def read_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Everything is checked here, before any of it reaches a driver."""
    path = Path(path)
    require_kind(path, FileKind.PUMICE)
    blobs = MappedBlobs(path)
    data = blobs.data
    _check_identity(path, data[:256])
    header_end = 8 + int.from_bytes(data[:8], "little")
    try:
        if header_end > min(len(data), 8 + MAX_HEADER_BYTES):
            raise FileFormatError(f"it is truncated, or its header's length ({header_end - 8:,} bytes) is wrong")
        if not blobs.is_intact():
            raise FileFormatError("its checksum does not match, so it was truncated or changed")
        table = parse_json(data[8:header_end])
        metadata = table.pop("__metadata__")
        blobs.extents = _extents(table, header_end, len(data))
        plans = tuple(from_json(Plan, text) for text in _plan_texts(metadata))
        for plan in plans:
            validate(plan, blobs)
    except FileFormatError as error:
        blobs.unpin()
        raise FileFormatError(f"{path} is damaged: {error}. {_AGAIN}") from None
    return Bundle(plans, blobs)


def _check_identity(path: Path, head: bytes) -> None:
    if head[8 : CHECKSUM.start] != OPENING:
        raise FileFormatError(f"{path} is damaged, or is not a .pumice file. {_AGAIN}")
    version = head[CHECKSUM.stop :].removeprefix(_BEFORE_VERSION).partition(b'"')[0]
    if version.isdigit() and int(version) > VERSION:
        raise FileFormatError(
            f"{path} has format version {int(version)}, and this Pumice reads up to {VERSION}. Upgrade Pumice, or "
            "compile the model again with this one."
        )


def _extents(table: dict[str, Any], start: int, file_size: int) -> dict[str, tuple[int, int]]:
    """The blobs follow one another in the table's order, and fill the rest of the file."""
    extents, offset = {}, 0
    for name, entry in table.items():
        shape = entry.get("shape") if isinstance(entry, dict) else None
        size = shape[0] if isinstance(shape, list) and shape and type(shape[0]) is int else -1
        if size < 0 or entry != {"dtype": "U8", "shape": [size], "data_offsets": [offset, offset + size]}:
            raise FileFormatError(f"the blob {name!r:.40} is not the run of bytes that follows the one before")
        extents[name] = (start + offset, start + offset + size)
        offset += size
    if start + offset != file_size:
        raise FileFormatError(f"it has {file_size:,} bytes where its header describes {start + offset:,}")
    return extents


def _plan_texts(metadata: Any) -> list[str]:
    if not isinstance(metadata, dict) or metadata.get("version") not in [str(n + 1) for n in range(VERSION)]:
        raise FileFormatError("its format version is unknown")
    count = sum(key.startswith("plan.") for key in metadata)
    texts = [text for number in range(count) if isinstance(text := metadata.get(f"plan.{number}"), str)]
    if not texts or len(texts) != count or metadata.get("plans") != str(count):
        raise FileFormatError("a plan is missing")
    return texts


def _check_savable(plan: Plan, blobs: Mapping[str, Blob | Streamed]) -> None:
    for method in plan.all_methods:
        for stage in leaves(method.stages):
            if isinstance(stage, HostCall) and (stage.function or not is_allowed(stage.origin.op)):
                where = " at ".join(filter(None, (stage.origin.op, stage.origin.source)))
                raise FileFormatError(
                    f"This program cannot be saved: {where} runs on the host, and a file may call only those of "
                    "PyTorch's own operators that are known to have no side effects. Write it with other operators, "
                    "or save the parts before and after it as two programs."
                )
        if opaque := _opaque_class(method.arguments):
            raise FileFormatError(
                f"This program cannot be saved: {method.name} takes a {opaque}, which a file cannot describe. "
                "Have it take tensors, or tuples, dicts or dataclasses of them."
            )
    try:
        validate(plan, blobs)
    except FileFormatError as error:
        raise FileFormatError(
            f"This program cannot be saved: {error}. That is a bug in Pumice; please report it."
        ) from None


def _opaque_class(tree: Tree) -> str | None:
    return tree.class_name if tree.kind is Kind.OBJECT else next(filter(None, map(_opaque_class, tree.children)), None)
