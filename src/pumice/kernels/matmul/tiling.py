"""The ways to cut a product into tiles, and what each takes of a device."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

from pumice.plan.dtypes import DType
from pumice.plan.target import MatrixShape, Target

Form: TypeAlias = Literal["scalar", "matrix", "vector"]

UNIT = 16
"""Bytes in a unit of shared memory, and in one load."""


def longest_span(target: Target) -> int:
    """How many neighbouring vectors of packed weights a thread may take, with the same loads and scale."""
    return 2 if target.lean else 8


@dataclass(frozen=True)
class Tiling:
    """A workgroup's share of a product, and how its workers divide it. A worker is a thread, or a subgroup."""

    form: Form
    rows: int
    columns: int
    depth: int  # Taken in each step.
    down: int
    across: int
    slices: int = 1  # Sets of down x across workers, each of which takes a part of the depth.
    stages: int = 1  # Steps whose loads are in flight while another is multiplied. Only a lean kernel may have none.
    buffers: int = 1  # Steps that shared memory holds. With two, a step has one barrier.
    overlaps: bool = False  # Fragments are loaded a part ahead. It takes one buffer, and a fixed count of steps.


@dataclass(frozen=True)
class Problem:
    """What the choice of a tiling depends on. Dynamic sizes are at typical values."""

    batch: int
    rows: int
    columns: int
    depth: int
    half: bool
    loads: tuple[int, int] = (1, 1)  # That a vector of each operand takes: more where it is gathered or computed.
    words: tuple[int, int] = (4, 4)  # The registers that those loads fill.
    addends: int = 0  # Loads that the epilogue makes for each result.
    packed: tuple[bool, bool] = (False, False)  # Whether each operand is unpacked on its way to shared memory.
    uneven: bool = False  # Each row takes an address of its own: it is a window of pixels, or may lie past the end.
    fixed_depth: bool = True


def as_floats(target: Target, *, grouped: bool) -> tuple[Target, int, bool]:
    """How a product of bytes is tiled: as on this target, with so many bytes to an element, and as halves or not.

    A dot product of four bytes takes the place of a float's multiply-add, and a fragment of bytes that of a fragment of
    half as many halves, so tiles and their costs carry over.
    """
    if grouped or (shape := target.fragment(DType.I8)) is None:
        return target, 4, False
    return replace(target, matrix_shapes=(MatrixShape(shape.m, shape.n, shape.k // 2, DType.F16, DType.F32),)), 2, True


@dataclass(frozen=True)
class Footprint:
    """A tiling's threads and shared memory on a target."""

    tiling: Tiling
    target: Target
    spare_units: int = 0  # In each buffer, for the padding of tiles that lie transposed.

    @cached_property
    def invocations(self) -> int:
        t = self.tiling
        return t.down * t.across * t.slices * (1 if t.form == "scalar" else self.target.subgroup_size or 1)

    @cached_property
    def operand_units(self) -> int:
        t = self.tiling
        if t.form == "scalar":
            return t.buffers * ((t.rows + t.columns) * t.depth // 4 + t.rows + t.columns // 4)
        return t.buffers * ((t.rows + t.columns) * (t.depth // 8 + 1) + self.spare_units)

    @property
    def result_padding(self) -> int:
        return 4 if self.tiling.form == "scalar" else 8

    def result_units(self, passes: int) -> int:
        t = self.tiling
        return t.slices * t.rows // passes * (t.columns + self.result_padding) // 4

    @cached_property
    def passes(self) -> int:
        """How many times shared memory is filled with results."""
        t, shape = self.tiling, self.target.fragment(DType.F16)
        bands = t.rows // t.down // (shape.m if shape and t.form == "matrix" else 1)
        for passes in range(1, bands):
            few = t.rows * t.columns <= 16 * passes * self.invocations  # Or the epilogue's code would be long.
            if bands % passes == 0 and few and self.result_units(passes) * UNIT <= self.target.limits.shared_bytes:
                return passes
        return bands

    @cached_property
    def shared_units(self) -> int:
        return max(self.operand_units, self.result_units(self.passes))

    @property
    def fits(self) -> bool:
        limits = self.target.limits
        threads = limits.invocations if self.tiling.form == "scalar" else self.target.most_threads
        return self.invocations <= threads and self.shared_units * UNIT <= limits.shared_bytes
