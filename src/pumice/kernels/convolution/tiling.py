"""The ways to cut a convolution into patches, and a model of their time.

Its rates are those that were fitted to products on an H100, since a step here is made of the same parts. They were
checked against 190 timings of 13 convolutions there.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pumice.kernels.matmul.costs import MATRIX_RATES
from pumice.kernels.matmul.tiling import UNIT
from pumice.plan.target import MatrixShape, Target

_BOOKKEEPING = 36  # Registers.


@dataclass(frozen=True)
class Patches:
    """A workgroup has down x across subgroups, and each has rows x columns fragments of results."""

    down: int
    across: int
    rows: int
    columns: int
    depth: int  # The channels of a step.


@dataclass(frozen=True)
class Problem:
    """Pairs are along y and x. Dynamic sizes are at typical values."""

    images: int  # With the product's batch.
    places: tuple[int, int]
    taps: tuple[int, int]  # Those that share a halo.
    dilations: tuple[int, int]
    other_taps: int
    inputs: int
    outputs: int
    flat: bool
    words: tuple[int, int]  # The registers that the loads of a vector fill: of pixels, and of weights.
    addends: int  # Loads that the epilogue makes for each result.


@dataclass(frozen=True)
class Footprint:
    patches: Patches
    problem: Problem
    fragment: MatrixShape
    target: Target

    @cached_property
    def invocations(self) -> int:
        return self.patches.down * self.patches.across * (self.target.subgroup_size or 1)

    @cached_property
    def patch(self) -> tuple[int, int]:
        fragments = self.patches.down * self.patches.rows
        return (1, fragments * self.fragment.m) if self.problem.flat else (fragments, self.fragment.m)

    @cached_property
    def outputs(self) -> int:
        return self.patches.across * self.patches.columns * self.fragment.n

    @cached_property
    def halo(self) -> int:
        sides = zip(self.patch, self.problem.taps, self.problem.dilations, strict=True)
        return math.prod(side + (taps - 1) * dilation for side, taps, dilation in sides)

    @cached_property
    def shared_units(self) -> int:
        vectors = self.patches.depth // 8
        operands = self.halo * (vectors + 1) + self.outputs * (self.problem.taps[0] * vectors + 1)
        return max(operands, self.patches.down * self.fragment.m * (self.outputs // 4 + 2))

    @cached_property
    def registers(self) -> float:
        p, shape, width = self.patches, self.fragment, self.target.subgroup_size or 1
        share = self.target.core.fragment_percent / 100 / width
        sums = p.rows * p.columns * shape.m * shape.n * share
        operands = (2 * shape.m + self.problem.taps[0] * p.columns * shape.n) * shape.k / 2 * share
        lines = zip((self.halo, self.problem.taps[0] * self.outputs), self.problem.words, strict=True)
        fetched = sum(math.ceil(count * p.depth / 8 / self.invocations) * (words + 2) for count, words in lines)
        results = 2 * p.down * shape.m * self.outputs / self.invocations * self.problem.addends
        return _BOOKKEEPING + sums + max(operands + fetched, results)

    @property
    def fits(self) -> bool:
        target = self.target
        fits = self.invocations <= target.most_threads and self.shared_units * UNIT <= target.limits.shared_bytes
        return fits and self.registers <= target.registers_for(self.invocations)

    @cached_property
    def nanoseconds(self) -> float:
        p, problem, shape, core = self.patches, self.problem, self.fragment, self.target.core
        (taps_y, taps_x), pixels = problem.taps, math.prod(self.patch)
        tiles = zip((*problem.places, problem.outputs), (*self.patch, self.outputs), strict=True)
        groups = math.ceil(problem.images * math.prod(math.ceil(a / b) for a, b in tiles) / self.target.cores)
        room = core.registers // (self.registers * self.invocations), core.shared_bytes // (self.shared_units * UNIT)
        resident = max(min(*room, groups), 1)
        rates = MATRIX_RATES.on(core, matrix=True)

        # For each column of taps.
        lines = self.halo / taps_x + taps_y * self.outputs
        loaded, products = 2 * p.depth * lines, pixels * self.outputs * p.depth * taps_y
        rows = min(p.rows + (taps_y - 1) * problem.dilations[0], p.rows * taps_y)
        read = 2 * p.depth * p.down * p.across * (rows * shape.m + taps_y * p.columns * shape.n)
        alone = products / (self.invocations / 32) * rates.worker_product
        alone += 2 * rates.barrier + loaded * rates.stored_byte
        steps = problem.other_taps * math.ceil(problem.inputs / p.depth) * taps_x

        def wave(count: float) -> float:
            limits = (
                count * (loaded * rates.loaded_byte + lines * rates.loaded_row),
                count * products * rates.product,
                count * (read + 2 * loaded) * rates.shared_byte,
                alone,
                rates.latency,
            )
            step: float = sum(x**rates.sharpness for x in limits) ** (1 / rates.sharpness)
            results = count * pixels * self.outputs * (rates.result + rates.partial) + p.rows * rates.result_pass
            return rates.start + steps * step + results

        full, rest = divmod(groups, resident)
        return full * wave(resident) + (wave(rest) if rest else 0)


@functools.lru_cache(256)
def ranked(problem: Problem, fragment: MatrixShape, target: Target) -> tuple[Footprint, ...]:
    """Those that fit, the fastest first."""
    found = (Footprint(patches, problem, fragment, target) for patches in _space(fragment))
    return tuple(sorted((x for x in found if x.fits and x.invocations >= 64), key=lambda x: x.nanoseconds))


def _space(fragment: MatrixShape) -> Iterator[Patches]:
    for sizes in itertools.product((2, 4, 8), (1, 2, 4), (2, 4, 8), (1, 2, 3, 4, 5), (16, 32, 64)):
        if (patches := Patches(*sizes)).depth % fragment.k == 0 and patches.down * patches.across <= 16:
            yield patches
