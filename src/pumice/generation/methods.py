"""The methods of a decoder's program. The network is traced once, for any sizes.

| method | what it does |
| --- | --- |
| `load` | takes the sequences, the cursor and the settings |
| `prompt`, `step` | run the network on the next few tokens, or the next one, and keep its logits |
| `take_best`, `draw_from_few`, `draw` | choose a token from those, add it to the sequences, and give it |
| `logits` | gives the logits |
| `reorder` | copies among the sequences' caches |
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from pumice.frontend.aten.shapes import expression
from pumice.frontend.capture import Captured
from pumice.frontend.tracing.tracer import Tracer
from pumice.frontend.variants import capture_with_variants
from pumice.generation import operators
from pumice.generation.operators import Sizes
from pumice.generation.settings import Word

Table = Mapping[Any, Callable[..., Any]]

EXAMPLE = Sizes(rows=4, length=128, scored=3, capacity=1024, source=96)  # Kernels are tiled for these.


class Feed:
    """What a network is given, while it is traced. It returns logits of the shape (rows, scored, vocabulary)."""

    def __init__(self, sizes: Tensor) -> None:
        self._sizes = sizes
        self.sizes = Sizes.of(sizes)
        fetched: Sequence[Tensor] = operators.fetch(sizes)
        self.tokens, self.positions, cursor, self.mask, self.own_mask = fetched
        self.start = cursor[0]  # How many tokens came before these.
        self.prompt_length = cursor[1]

    @property
    def scored(self) -> Tensor:
        """Which of the tokens get logits."""
        first: int = self.sizes.length - self.sizes.scored
        return torch.arange(self.sizes.scored) + first

    def append(self, name: str, new: Tensor) -> Tensor:
        """Caches (rows, ..., length, width), and gives (rows, ..., capacity, width). What `mask` hides is stale."""
        whole: Tensor = operators.append(self._sizes, name, new, self.start)
        return whole

    def recall(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """What the call before retained. `shape` leaves out the rows."""
        found: Tensor = operators.recall(self._sizes, name, (self.sizes.rows, *shape), dtype)
        return found

    def retain(self, name: str, value: Tensor) -> None:
        operators.retain(self._sizes, name, value)

    @functools.cached_property
    def has_begun(self) -> Tensor:
        """For each row, whether anything but padding came before."""
        return (self.mask & (torch.arange(self.sizes.capacity) < self.start)).any(1)


class _Advance(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, sizes: Tensor) -> None:
        operators.finish(sizes, self.network(Feed(sizes)).float())


class _Call(torch.nn.Module):
    def __init__(self, operator: Any, constant: object) -> None:
        super().__init__()
        self.operator, self.constant = operator, constant

    def forward(self, sizes: Tensor) -> Any:
        return self.operator(sizes, self.constant)


class _Load(torch.nn.Module):
    def forward(
        self, sizes: Tensor, tokens: Tensor, places: Tensor, seen: Tensor, cursor: Tensor, settings: Tensor
    ) -> None:
        operators.load(sizes, tokens, places, seen, cursor, settings)


class _Reorder(torch.nn.Module):
    def forward(self, sizes: Tensor, sources: Tensor) -> None:
        operators.reorder(sizes, sources)


def capture_methods(network: torch.nn.Module, table: Table, context: int, *, in_chunks: bool) -> dict[str, Captured]:
    """Unless `in_chunks`, the network takes one token at a time, and there is no method `prompt`."""
    length = min(EXAMPLE.length, max(context // 2, 4))
    example = EXAMPLE._replace(length=length, capacity=min(EXAMPLE.capacity, max(context - 2, 6)))
    general = capture("prompt", _Advance(network), table, example=example if in_chunks else _one_token(example))
    (finish,) = general.module.graph.find_nodes(op="call_function", target=operators.finish)
    vocabulary = finish.args[1].meta["val"].shape[-1]
    methods = [general] * in_chunks + [_for_one_token(general), *_others(vocabulary, table)]
    return {method.name: method for method in methods}


def _one_token(example: Sizes[int]) -> Sizes[int]:
    return example._replace(length=1, scored=1)


def capture(
    name: str, module: torch.nn.Module, table: Table, *others: Tensor, example: Sizes[int] = EXAMPLE
) -> Captured:
    """Of a module that takes `sizes` and any `others`. An extent varies if it is among the example's, and above 1.

    What the module's Python asks about a size of one is not followed up, since each answer would cost another trace.
    The path that it takes for several tokens must serve for one.
    """
    dims = {extent: Dim.DYNAMIC(min=1) for extent in example if extent > 1}
    inputs = (torch.empty(0, *example, dtype=torch.int32), *others)
    shapes = tuple({axis: dims[n] for axis, n in enumerate(x.shape) if n in dims} for x in inputs)
    trace = Tracer(module).first(inputs, shapes)
    return capture_with_variants(name, replace(trace, decisions=()), table)


def _for_one_token(general: Captured) -> Captured:
    """The same graph. The compiler goes on to make kernels for a single sequence too."""
    sizes = Sizes.of(general.inputs[0].meta["val"])
    ones = {expression(size): (1, 1) for size in (sizes.length, sizes.scored) if not isinstance(size, int)}
    variants = tuple(_for_one_token(variant) for variant in general.variants)
    name = general.name.replace("prompt", "step")
    return replace(general, name=name, ranges={**general.ranges, **ones}, variants=variants)


def _others(vocabulary: int, table: Table) -> list[Captured]:
    def integers(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32)

    sequences = (integers(EXAMPLE.rows, EXAMPLE.capacity) for _ in range(3))
    return [
        capture("load", _Load(), table, *sequences, integers(2), integers(Word.END)),
        *(capture(how, _Call(operators.choose, how), table, example=_one_token(EXAMPLE)) for how in operators.CHOOSERS),
        capture("logits", _Call(operators.logits, vocabulary), table),
        capture("reorder", _Reorder(), table, integers(EXAMPLE.rows)),
    ]
