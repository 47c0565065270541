"""What a device can do. The compiler reads only this, never a live device, so a test can shrink any limit."""

from dataclasses import dataclass, replace
from enum import Enum

from pumice.plan.dtypes import DType

SOFTWARE_LOOP_LIMIT = 65535  # Mesa's software driver silently leaves a thread's loops after this many rounds in all.


class Feature(Enum):
    """An optional ability of a device that a kernel may rely on."""

    INT8 = "shaderInt8"
    INT16 = "shaderInt16"
    INT64 = "shaderInt64"
    FLOAT16 = "shaderFloat16"
    FLOAT64 = "shaderFloat64"
    STORAGE8 = "storageBuffer8BitAccess"
    STORAGE16 = "storageBuffer16BitAccess"
    SUBGROUP_OPS = "subgroupArithmetic"  # With shuffles and votes, in compute shaders.
    SUBGROUP_PINNING = "subgroupSizeControl"  # With full subgroups.
    FLOAT_CONTROLS = "shaderSignedZeroInfNanPreserveFloat32"
    MEMORY_MODEL = "vulkanMemoryModel"
    INTEGER_DOT = "shaderIntegerDotProduct"
    MATRIX = "cooperativeMatrix"
    MATRIX2 = "cooperativeMatrix2NV"  # Every part of VK_NV_cooperative_matrix2.
    FLOAT64_CONTROLS = "shaderSignedZeroInfNanPreserveFloat64"
    MATRIX_BFLOAT16 = "shaderBFloat16CooperativeMatrix"  # With the type itself.


@dataclass(frozen=True)
class MatrixShape:
    """One subgroup-wide multiply-add of the matrix units: (m x k) times (k x n)."""

    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType


@dataclass(frozen=True)
class Limits:
    """The defaults are the least that Vulkan 1.1 allows."""

    bindings: int = 4  # Storage buffers in one kernel.
    buffer_range: int = 1 << 27  # Bytes in one binding.
    allocation: int = 1 << 30  # Bytes in one buffer.
    offset_alignment: int = 256
    push_constant_bytes: int = 128
    groups: int = 65535  # Workgroups along each axis of a dispatch.
    invocations: int = 128  # Threads in a workgroup, which is always one-dimensional.
    shared_bytes: int = 1 << 14
    image_extent: int = 4096  # Texels along each side of a 2-d image.
    subgroups: int = 1024  # In a workgroup whose width is pinned. Only a device that can pin one limits them.


@dataclass(frozen=True)
class Core:
    """One compute unit, as the cost models see it. The defaults are an H100's, on which the models were fitted."""

    registers: int = 65536  # Words of 32 bits, for all its threads.
    shared_bytes: int = 100 << 10  # For all its workgroups. Vulkan gets no more of an H100's 228 KB.
    threads: int = 512  # About what it takes to hide the latency of memory.
    products: int = 128  # Multiply-adds of floats in a cycle.
    matrix_products: int = 2048  # And of halves, on the matrix units.
    bandwidth: int = 128  # Bytes in a cycle, from shared memory or the nearest cache.
    dispatch_work: int = 150_000  # Operations that it does, or bytes that it reads, in the time of one more dispatch.
    fragment_percent: int = 100  # The registers that a cooperative matrix takes, against the words that it holds.


@dataclass(frozen=True)
class Target:
    name: str
    vulkan: tuple[int, int] = (1, 1)
    features: frozenset[Feature] = frozenset()
    limits: Limits = Limits()
    subgroup_size: int | None = None  # The width that kernels may count on; None where it is unknown or varies.
    matrix_shapes: tuple[MatrixShape, ...] = ()
    cores: int = 8  # Compute units to fill with workgroups. A hint for speed, never for correctness.
    vendor_id: int = 0
    driver: str = ""  # Name and version, which key stored timings.
    software: bool = False
    family: str = ""  # The row of `families.py` that the next two come from. All three are hints, as `cores` is.
    registers: int = 255  # Words that a thread can hold without spilling, at `subgroup_size`.
    core: Core = Core()
    vendors: tuple[int, ...] = ()  # Whose GPUs a preset is meant for, if not all. It guides the choice of a plan.

    @property
    def most_threads(self) -> int:
        """In a workgroup that counts on `subgroup_size`."""
        return min(self.limits.invocations, self.limits.subgroups * (self.subgroup_size or self.limits.invocations))

    @property
    def lean(self) -> bool:
        """Whether registers are so few that kernels should give up some unrolling and fetching ahead to save them."""
        return self.registers <= 128

    @property
    def busy_threads(self) -> int:
        """As many as keep the whole device at work."""
        return self.cores * self.core.threads

    def registers_for(self, threads: int) -> float:
        """Of each thread in a workgroup of this many, which must fit one core."""
        # Four SIMDs have a quarter each, and the one with most subgroups decides.
        if self.family in ("gcn", "nvidia", "nvk"):
            threads += -threads % (256 if self.family == "gcn" else 128)
        return min(self.registers, self.core.registers / threads)

    def has(self, *features: Feature) -> bool:
        return self.features.issuperset(features)

    def fragment(self, operand: DType) -> MatrixShape | None:
        """The largest multiply-add of halves into floats, or of bytes into integers, that loads whole vectors."""
        accumulator, needs = (DType.I32, Feature.INT8) if operand is DType.I8 else (DType.F32, Feature.MATRIX)
        if not self.has(Feature.MATRIX, needs) or self.subgroup_size is None:
            return None
        typed = (x for x in self.matrix_shapes if (x.operand, x.accumulator) == (operand, accumulator))
        usable = (x for x in typed if x.k * operand.itemsize % 16 == x.n % 8 == 0)
        return max(usable, key=lambda x: x.m * x.n * x.k, default=None)

    def multiplying(self, operand: DType) -> "Target":
        """As templates see it for such operands. They tile bfloat16 as halves, and never need sums of that type."""
        if operand is not DType.BF16:
            return self
        offered = self.matrix_shapes if self.has(Feature.MATRIX_BFLOAT16) else ()
        own = (x for x in offered if (x.operand, x.accumulator) == (operand, DType.F32))
        shapes = (replace(x, operand=DType.F16, accumulator=sums) for x in own for sums in (DType.F32, DType.F16))
        return replace(self, matrix_shapes=tuple(shapes))

    def multiplies_bytes(self, *, half: bool, grouped: bool = False) -> bool:
        """Whether it does so faster than floats or halves.

        Matrix units for halves outrun plain dot products, which alone can take a scale for each group of terms.
        """
        if self.fragment(DType.I8) and not grouped:
            return True
        return self.has(Feature.INTEGER_DOT) and not (half and self.fragment(DType.F16))
