"""A compiled program: buffers, sizes and dispatches. Nothing here knows an operator."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pumice.plan.dtypes import DType
from pumice.plan.sizes import Size, evaluate
from pumice.plan.target import Feature, MatrixShape, Target
from pumice.plan.tree import Tree

if TYPE_CHECKING:
    from pumice.plan.streams import Streamed

Blob: TypeAlias = NDArray[np.uint8]
"""Flat bytes: a packed weight, the initial value of some state, a SPIR-V module or its Slang source."""

PADDING = 16
"""Every tensor's memory is rounded up to this many bytes, and is never empty, so the widest load stays inside."""

STATUS_BYTES = 16
"""The status buffer's words: 1 + the failed check's number (0 if none), the low and high word of its value, and the
greatest `FIRST_OVERFLOW - number` among those of `Segment.overflows` that happened (0 if none)."""

FIRST_OVERFLOW = 0xFFFFFFFF

MOST_LOOPS, MOST_ROUNDS = 6, 1 << 20
"""Around one dispatch."""

MOST_AT_ONCE = 1024
"""Turns of a `While` in one recording."""

IMAGE_WIDTH = 4096
"""Texels in each row of an image that holds a tensor. Every device allows this many."""

SAMPLED_IMAGES, STORAGE_IMAGES = 16, 4
"""How many images every device lets one kernel read, and write."""


class Space(Enum):
    """Which kind of buffer a window looks into, and so what its `buffer` numbers."""

    WEIGHTS = "weights"  # Plan.weights
    STATE = "state"  # Plan.state
    ARENA = "arena"  # Segment.arenas
    INPUT = "input"  # Segment.inputs; only read
    OUTPUT = "output"  # Segment.outputs; only written
    STATUS = "status"  # One buffer, zeroed before each segment
    WEIGHT_IMAGE = "weight_image"  # Plan.images
    IMAGE = "image"  # Segment.images

    @property
    def is_image(self) -> bool:
        """An image is bound whole: for reading through the texture cache, or for writing, never both."""
        return self in (Space.WEIGHT_IMAGE, Space.IMAGE)


@dataclass(frozen=True)
class Window:
    """A range of bytes bound to a kernel."""

    space: Space
    buffer: int
    offset: Size
    size: Size
    writes: bool = False


@dataclass(frozen=True)
class Placement:
    blob: str
    offset: int


@dataclass(frozen=True)
class Block:
    """A device buffer that lives as long as the program. Bytes that no blob covers are zero."""

    size: int
    contents: tuple[Placement, ...]
    grows: bool = False  # State that gets more zeros at its end whenever a window reaches past that.
    scratch: bool = False  # Stages hand tensors on in it, and no call needs what an earlier one left there.


@dataclass(frozen=True)
class Variable:
    """A row-major tensor in the state, by the name under which a host reads and writes it."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    block: int
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Image:
    """Bytes held as texels, row after row."""

    size: Size
    texel: int  # Its bytes: 16 for four 32-bit channels, 8 for four of 16 bits, 4 for one of 32.
    blob: str | None = None  # A weight's contents.


@dataclass(frozen=True)
class Kernel:
    """A compute shader: entry point `main`, storage buffers 0, 1, ... of set 0, and 32-bit push constants."""

    name: str
    spirv: str  # A blob's name.
    source: str  # A blob's name.
    bindings: int
    constants: int
    invocations: int
    shared_bytes: int = 0
    features: frozenset[Feature] = frozenset()
    subgroup_size: int | None = None  # The width it was written for, to be pinned where the device allows.
    sampled_images: tuple[int, ...] = ()  # The bindings that are images to read, in place of buffers.
    storage_images: tuple[int, ...] = ()  # And those that are images to write.
    matrix_shapes: tuple[MatrixShape, ...] | None = None  # Those that it multiplies; if not said, all the target's.
    vulkan: tuple[int, int] | None = None  # The oldest version that takes its SPIR-V; if not said, the target's.

    @property
    def buffers(self) -> int:
        return self.bindings - len(self.sampled_images) - len(self.storage_images)


@dataclass(frozen=True)
class Origin:
    """An operator of the user's model."""

    op: str  # Such as "aten.linear.default".
    source: str = ""  # "file.py:line"
    module: str = ""  # The submodule's qualified name.

    def __str__(self) -> str:
        return f"{self.op} at {self.source}" if self.source else self.op


@dataclass(frozen=True)
class Loop:
    """Repeats a dispatch for start = 0, step, 2 step, ... below `end`, with count = min(step, end - start).

    Its windows, constants, groups, flops and work may use those two, by the names that `loop_symbols` gives.
    """

    end: Size
    step: Size


@dataclass(frozen=True)
class Dispatch:
    kernel: int
    windows: tuple[Window, ...]
    constants: tuple[Size, ...]
    groups: tuple[Size, Size, Size]  # Skipped when any is zero.
    barrier: bool  # Wait for everything before it. This holds even when the dispatch itself is skipped.
    guard: Size = 1  # When zero, the dispatch and its barrier are left out.
    indirect: Window | None = None  # Three words on the device that replace `groups`.
    origins: tuple[Origin, ...] = ()
    flops: Size = 0
    work: Size | None = None  # The flops of a product that would take as long. Without it, a runtime guesses.
    loops: tuple[Loop, ...] = ()  # Nested, outermost first. Each round after the first waits behind a barrier.


@dataclass(frozen=True)
class Check:
    """What a failed device-side check means. `message` may contain {value} and {bound}."""

    message: str
    bound: Size = 0


@dataclass(frozen=True)
class Overflow:
    """A place where a value may be too large for a half."""

    origin: Origin
    keep_fp32: tuple[str, ...]  # A value of that option under which it cannot happen.


@dataclass(frozen=True)
class Segment:
    """A run of GPU work. Its inputs and outputs number `Method.values`, each a row-major buffer of its own."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    arenas: tuple[Size, ...]
    dispatches: tuple[Dispatch, ...]
    checks: tuple[Check, ...] = ()
    late_checks: bool = False  # A check can fail after state was written, so the runtime keeps a copy to go back to.
    images: tuple[Image, ...] = ()  # Scratch, like the arenas.
    overflows: tuple[Overflow, ...] = ()  # The earliest first.


@dataclass(frozen=True)
class HostCall:
    """An operator left to PyTorch. `arguments` is the pair (args, kwargs); its leaves are `inputs`, in order."""

    origin: Origin
    reason: str
    arguments: Tree
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # The flattened results.
    function: Callable[..., Any] | None = field(default=None, compare=False, repr=False)  # If no name says. Not saved.


@dataclass(frozen=True)
class If:
    """Runs one of two lists of stages. Afterwards only the values and symbols that both of them make exist."""

    condition: Size
    then: "tuple[Stage, ...]"  # If it is not zero.
    otherwise: "tuple[Stage, ...]"


@dataclass(frozen=True)
class While:
    """Repeats its body while any turns are left. The values and symbols that a turn makes end with it."""

    turns: Size  # How many are sure to be left at the start.
    body: "tuple[Stage, ...]"
    more: int  # A number that the body makes: how many are sure to be left after this turn.
    origin: Origin
    at_once: Size = 1  # So many turns of a body that is one segment may run before `more` is read.

    def most_at_once(self, sizes: Mapping[str, int]) -> int:
        return min(max(evaluate(self.at_once, sizes), 1), MOST_AT_ONCE)


Stage: TypeAlias = Segment | HostCall | If | While


def leaves(stages: Iterable[Stage]) -> Iterator[Segment | HostCall]:
    """With those of every branch and loop, in the order in which they are written."""
    for stage in stages:
        if isinstance(stage, Segment | HostCall):
            yield stage
        else:
            yield from leaves(stage.body if isinstance(stage, While) else stage.then + stage.otherwise)


@dataclass(frozen=True)
class HostValue:
    """Something that a method holds on the host: an argument, a result, or a value between two stages."""

    name: str
    dtype: DType
    shape: tuple[Size, ...]
    number: bool = False  # A Python number, not a tensor. A segment sees it as a tensor of no dimensions.
    size: Size | None = None  # For an integer or Boolean number: what it equals.
    blob: str | None = None  # For a constant that a host call reads: its bytes.
    strides: tuple[Size, ...] | None = None  # For an argument whose layout changes the result: what it must be.
    room: Size | None = None  # If the segment that makes it also binds its shape's sizes: the elements to set aside.


@dataclass(frozen=True)
class Symbol:
    """A dynamic size, bound once `value` exists: its extent along `dim` equals scale * symbol + shift."""

    name: str
    low: int
    high: int | None
    value: int
    dim: int | None  # None when the value is a number, which is then used in place of an extent.
    scale: int = 1
    shift: int = 0


@dataclass(frozen=True)
class Condition:
    """Must be nonzero, or the call is an InputError. Tested as soon as all its symbols are bound."""

    holds: Size
    message: str


@dataclass(frozen=True)
class WriteBack:
    """An argument that the model mutates, and its final value."""

    input: int
    value: int


@dataclass(frozen=True)
class Method:
    name: str
    values: tuple[HostValue, ...]
    arguments: Tree  # The pair (args, kwargs); its leaves are `inputs`, in order.
    inputs: tuple[int, ...]
    results: Tree  # Its leaves are `outputs`, in order.
    outputs: tuple[int, ...]  # May repeat a value, or name an input.
    stages: tuple[Stage, ...]
    symbols: tuple[Symbol, ...] = ()
    conditions: tuple[Condition, ...] = ()
    write_backs: tuple[WriteBack, ...] = ()
    variants: tuple["Method", ...] = ()  # Arguments that this method refuses go to the first of these that takes them.


@dataclass(frozen=True)
class Plan:
    """A whole program for one target."""

    target: Target
    precision: str
    kernels: tuple[Kernel, ...]
    weights: tuple[Block, ...]
    state: tuple[Block, ...]
    methods: tuple[Method, ...]
    notes: tuple[str, ...] = ()  # What the compiler wants the user to know, for the report.
    images: tuple[Image, ...] = ()  # Weights.
    variables: tuple[Variable, ...] = ()  # All of the state, or else none of it.

    @property
    def all_methods(self) -> tuple[Method, ...]:
        """With their variants."""
        return tuple(each for method in self.methods for each in (method, *method.variants))

    @property
    def segments(self) -> list[Segment]:
        return [stage for method in self.all_methods for stage in leaves(method.stages) if isinstance(stage, Segment)]


@dataclass(frozen=True)
class Bundle:
    """What a `.pumice` file holds: a plan for each target, and their blobs, named by content."""

    plans: tuple[Plan, ...]
    blobs: "Mapping[str, Blob | Streamed]"  # Kernels are never streamed.


def loop_symbols(number: int) -> tuple[str, str]:
    """The start and the count in a round of a dispatch's loop."""
    return f"#start{number}", f"#count{number}"


def image_shape(size: int, texel: int) -> tuple[int, int]:
    """The width and height of an image for so many bytes."""
    texels = max(-(-size // PADDING), 1) * PADDING // texel
    return min(texels, IMAGE_WIDTH), -(-texels // IMAGE_WIDTH)


def blob_name(data: Blob) -> str:
    """A name that only these bytes have. SHA-256 is the fastest hash at hand: processors have instructions for it."""
    return hashlib.sha256(np.ascontiguousarray(data).data).hexdigest()[:32]
