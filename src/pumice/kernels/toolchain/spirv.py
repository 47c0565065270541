"""What a SPIR-V module needs of a device, read from the module itself so that there is one truth."""

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum

from pumice.errors import LoweringError
from pumice.plan.target import Feature

_HEADER_WORDS = 5
_WORKGROUP_STORAGE = 4
_PRESERVE_CAPABILITY = 4466
_PRESERVE_MODE = 4461
_NO_CONTRACTION = 42
_FLOAT_ARITHMETIC = (129, 131, 133, 136)  # OpFAdd, OpFSub, OpFMul and OpFDiv.
_FLOAT64_CAPABILITY = 10
_STORAGE_ONLY = {4434: 4433, 4449: 4448}  # UniformAndStorageBuffer{16,8}BitAccess to StorageBuffer{16,8}BitAccess.
_MEMORY_MODEL_CAPABILITY = 5345
_WORKGROUP_SCOPE = 2
_POINTER_SOURCES = (55, 59, 65, 66, 67, 83)  # Parameters, variables, access chains and copies.
_ALIGNED, _MAKE_AVAILABLE, _MAKE_VISIBLE, _NON_PRIVATE = 0x2, 0x8, 0x10, 0x20
# Loads and stores of values, matrices and tensors: which operands are the pointer and the mask, and what they must do.
_ACCESSES = {
    61: (2, 3, _MAKE_VISIBLE),
    62: (0, 2, _MAKE_AVAILABLE),
    4457: (2, 5, _MAKE_VISIBLE),
    4458: (0, 4, _MAKE_AVAILABLE),
    5367: (2, 5, _MAKE_VISIBLE),
    5368: (0, 3, _MAKE_AVAILABLE),
}


class Op(IntEnum):
    EXTENSION = 10
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_VOID = 19
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_MATRIX = 24
    TYPE_ARRAY = 28
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    CONSTANT = 43
    FUNCTION = 54
    VARIABLE = 59
    DECORATE = 71


# Capabilities by their numbers in the SPIR-V specification. None stands for what every Vulkan 1.1 device has.
_FEATURES: dict[int, Feature | None] = {
    0: None,  # Matrix
    1: None,  # Shader
    50: None,  # ImageQuery
    61: None,  # GroupNonUniform
    9: Feature.FLOAT16,
    _FLOAT64_CAPABILITY: Feature.FLOAT64,
    11: Feature.INT64,
    22: Feature.INT16,
    39: Feature.INT8,
    **dict.fromkeys((62, 63, 64, 65, 66), Feature.SUBGROUP_OPS),  # Vote, arithmetic, ballot and both shuffles.
    4433: Feature.STORAGE16,
    4448: Feature.STORAGE8,
    _PRESERVE_CAPABILITY: Feature.FLOAT_CONTROLS,
    **dict.fromkeys((5345, 5346), Feature.MEMORY_MODEL),
    **dict.fromkeys((6016, 6017, 6018, 6019), Feature.INTEGER_DOT),
    6022: Feature.MATRIX,
    **dict.fromkeys((5116, 5118), Feature.MATRIX_BFLOAT16),
    **dict.fromkeys((5430, 5431, 5432, 5433, 5434, 5439), Feature.MATRIX2),
}

Instruction = tuple[int, tuple[int, ...]]


def _words(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 4}I", data)


def instructions(spirv: bytes) -> Iterator[Instruction]:
    """Each instruction's opcode and operands."""
    words, at = _words(spirv), _HEADER_WORDS
    while at < len(words):
        length = words[at] >> 16
        yield words[at] & 0xFFFF, words[at + 1 : at + length]
        at += length


def _assemble(header: bytes, code: Iterable[Instruction]) -> bytes:
    words = [word for op, operands in code for word in ((len(operands) + 1) << 16 | op, *operands)]
    return header[: 4 * _HEADER_WORDS] + struct.pack(f"<{len(words)}I", *words)


def _capabilities(spirv: bytes) -> Iterator[int]:
    for op, operands in instructions(spirv):
        if op != Op.CAPABILITY:
            return
        yield operands[0]


def narrow_capabilities(spirv: bytes) -> bytes:
    """Slang asks for narrow types in uniform buffers too, which kernels never use and many devices lack."""
    declared = list(_capabilities(spirv))
    code = [(int(Op.CAPABILITY), (c,)) for c in dict.fromkeys(_STORAGE_ONLY.get(c, c) for c in declared)]
    return _assemble(spirv, code) + spirv[4 * (_HEADER_WORDS + 2 * len(declared)) :]


def forbid_contraction(spirv: bytes) -> bytes:
    """Marks all float64 arithmetic exact. In float32, kernels ask for that themselves: see `math_exact.slang`."""
    if _FLOAT64_CAPABILITY not in _capabilities(spirv):
        return spirv
    code = list(instructions(spirv))
    double = next((operands[0] for op, operands in code if op == Op.TYPE_FLOAT and operands[1] == 64), None)
    exact = (operands[1] for op, operands in code if op in _FLOAT_ARITHMETIC and operands[0] == double)
    marks = [(int(Op.DECORATE), (result, _NO_CONTRACTION)) for result in exact]
    at = next(at for at, (op, _) in enumerate(code) if op == Op.DECORATE or Op.TYPE_VOID <= op <= Op.TYPE_POINTER)
    return _assemble(spirv, code[:at] + marks + code[at:])


def share_workgroup_memory(spirv: bytes) -> bytes:
    """Makes barriers order the accesses to shared memory.

    Matrices need Vulkan's memory model. There an access is private to its thread unless it is marked, which Slang
    leaves undone, and a driver may move a private access across a barrier.
    """
    if _MEMORY_MODEL_CAPABILITY not in _capabilities(spirv):
        return spirv
    code = list(instructions(spirv))
    types = {operands[0] for op, operands in code if op == Op.TYPE_POINTER and operands[1] == _WORKGROUP_STORAGE}
    pointers = {operands[1] for op, operands in code if op in _POINTER_SOURCES and operands[0] in types}
    if not pointers:
        return spirv
    scope = _words(spirv[12:16])[0]  # The first number that names nothing yet.
    for at, (op, operands) in enumerate(code):
        if op in _ACCESSES and operands[_ACCESSES[op][0]] in pointers:
            _, place, duty = _ACCESSES[op]
            mask, *rest = operands[place:] or (0,)
            if not mask & duty:
                rest.insert(bool(mask & _ALIGNED), scope)
                code[at] = op, (*operands[:place], mask | duty | _NON_PRIVATE, *rest)
    integer = next(operands[0] for op, operands in code if op == Op.TYPE_INT and operands[1] == 32)
    functions = next(at for at, (op, _) in enumerate(code) if op == Op.FUNCTION)
    code.insert(functions, (Op.CONSTANT, (integer, scope, _WORKGROUP_SCOPE)))
    return _assemble(spirv[:12] + struct.pack("<2I", scope + 1, 0), code)


def required_features(spirv: bytes) -> frozenset[Feature]:
    capabilities = set(_capabilities(spirv))
    if unknown := capabilities - _FEATURES.keys():
        raise LoweringError(
            f"A kernel needs the SPIR-V capabilities {sorted(unknown)}, which no target describes. "
            "That is a bug in Pumice: please report it."
        )
    features = {feature for capability in capabilities if (feature := _FEATURES[capability])}
    modes = (operands[1:] for op, operands in instructions(spirv) if op == Op.EXECUTION_MODE)
    if Feature.FLOAT64 in features and (_PRESERVE_MODE, 64) in modes:
        features.add(Feature.FLOAT64_CONTROLS)
    return frozenset(features)


def _round_up(size: int, alignment: int) -> int:
    return math.ceil(size / alignment) * alignment


def _struct_layout(members: list[tuple[int, int]]) -> tuple[int, int]:
    end = 0
    for size, alignment in members:
        end = _round_up(end, alignment) + size
    return end, max((alignment for _, alignment in members), default=1)


def shared_bytes(spirv: bytes) -> int:
    """The workgroup memory that Vulkan charges a kernel at most: its variables, laid out as in a storage buffer."""
    layouts: dict[int, tuple[int, int]] = {}  # A type's size and alignment.
    constants: dict[int, int] = {}
    variables = []
    for instruction in instructions(spirv):
        match instruction:
            case Op.CONSTANT, (_, name, value, *_):
                constants[name] = value
            case Op.TYPE_BOOL, (name,):
                layouts[name] = 4, 4
            case Op.TYPE_INT | Op.TYPE_FLOAT, (name, bits, *_):
                layouts[name] = bits // 8, bits // 8
            case Op.TYPE_VECTOR, (name, element, count):
                layouts[name] = layouts[element][0] * count, layouts[element][0] * _round_up(count, 2)
            case Op.TYPE_MATRIX, (name, column, count):
                layouts[name] = _round_up(*layouts[column]) * count, layouts[column][1]
            case Op.TYPE_ARRAY, (name, element, length) if element in layouts and length in constants:
                layouts[name] = _round_up(*layouts[element]) * constants[length], layouts[element][1]
            case Op.TYPE_STRUCT, (name, *members) if all(member in layouts for member in members):
                size, alignment = _struct_layout([layouts[member] for member in members])
                layouts[name] = _round_up(size, alignment), alignment
            case Op.TYPE_POINTER, (name, storage, pointee) if storage == _WORKGROUP_STORAGE:
                layouts[name] = layouts[pointee]
            case Op.VARIABLE, (pointer, _, storage, *_) if storage == _WORKGROUP_STORAGE:
                variables.append(layouts[pointer])
            case Op.FUNCTION, _:
                break
    return _struct_layout(variables)[0]


def preserve_special_values(spirv: bytes, *, in_doubles: bool = False) -> bytes:
    """Obliges the driver to honour NaN, infinity and the sign of zero, which it may otherwise assume away."""
    if _PRESERVE_CAPABILITY in _capabilities(spirv):
        return spirv
    code = list(itertools.takewhile(lambda x: x[0] != Op.DECORATE, instructions(spirv)))  # The rest stays as it is.
    rest = spirv[4 * (_HEADER_WORDS + sum(1 + len(operands) for _, operands in code)) :]
    entry = next(at for at, (op, _) in enumerate(code) if op == Op.ENTRY_POINT)
    for width in (32, 64) if in_doubles and _FLOAT64_CAPABILITY in _capabilities(spirv) else (32,):
        code.insert(entry + 1, (Op.EXECUTION_MODE, (code[entry][1][1], _PRESERVE_MODE, width)))
    if _words(spirv[4:8])[0] < 0x10400:  # The extension is part of SPIR-V 1.4.
        code.insert(len(list(_capabilities(spirv))), (Op.EXTENSION, _words(b"SPV_KHR_float_controls\0\0")))
    return _assemble(spirv, [(Op.CAPABILITY, (_PRESERVE_CAPABILITY,)), *code]) + rest
