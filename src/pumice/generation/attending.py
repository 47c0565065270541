"""A decoder whose network also attends to what an encoder gave. Its program has one more method, `attend`.

That takes the encoder's result where it lies, on the device, and keeps each layer's keys and values of it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.export import Dim

from pumice.frontend.capture import Captured
from pumice.frontend.tracing.tracer import Tracer
from pumice.frontend.variants import capture_with_variants
from pumice.generation.decoder import Decoder, Integers, Sequences
from pumice.generation.methods import EXAMPLE, Table
from pumice.generation.rules import Ruled
from pumice.generation.settings import Settings
from pumice.runtime import Program


class Encoded(NamedTuple):
    states: Any  # (sources, length, width), in float32.
    visible: Any  # (sources, length): which of those are no padding.


class Form(NamedTuple):
    """Of the states that a decoder is compiled for. It has faster kernels if their length is known."""

    length: int | None
    width: int

    def includes(self, other: "Form") -> bool:
        return self.width == other.width and self.length in (None, other.length)


def capture_attend(network: torch.nn.Module, form: Form, table: Table) -> Captured:
    """The network takes the states and their mask, with a row for each sequence, and keeps what it wants of them."""
    shape = EXAMPLE.rows - 1, form.length or EXAMPLE.source
    origins = torch.zeros(EXAMPLE.rows, dtype=torch.int32)
    inputs = torch.zeros(*shape, form.width), torch.ones(shape, dtype=torch.bool), origins
    varying = {axis: Dim.DYNAMIC(min=1) for axis in range(1 if form.length else 2)}
    trace = Tracer(_Attend(network)).first(inputs, (varying, varying, {0: varying[0]}))
    return capture_with_variants("attend", replace(trace, decisions=()), table)


class _Attend(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network, self.training = network, False

    def forward(self, states: Tensor, visible: Tensor, origins: Tensor) -> None:
        self.network(states.index_select(0, origins), visible.index_select(0, origins))


class Attending(Decoder):
    def __init__(self, program: Program, context: int, form: Form) -> None:
        super().__init__(program, context)
        self.form, self._rules = form, b""
        self._encoded: Encoded | None = None
        self._origins: Integers = np.zeros(0, np.int32)

    @property
    def vocabulary(self) -> int:
        return int(self._vocabulary)

    def attend(self, encoded: Encoded, origins: Integers) -> None:
        """From now on, each sequence attends to the source that `origins` has for it."""
        if encoded is not self._encoded or not np.array_equal(origins, self._origins):
            with self._turn():
                self.forget()
                self._encoded = None
                self.program.method("attend")(*encoded, origins)
                self._encoded, self._origins = encoded, origins
                self.source = 1 if self.form.length else encoded.states.shape[1]

    def _kin(self, row: int) -> NDArray[np.bool_]:
        same: NDArray[np.bool_] = self._origins == self._origins[row]
        return same

    def _feed(self, prompt: Sequences, settings: Settings, *args: Any, **kwargs: Any) -> Iterator[NDArray[np.float32]]:
        assert prompt.rows == len(self._origins)
        if isinstance(settings, Ruled) and settings.numbers != self._rules:
            self._rules = b""
            sizes = np.empty((0, 1, 1, 1, 1, 1), np.int32)
            self.program.method("set_rules")(sizes, np.frombuffer(settings.numbers, np.int32)[None])
            self._rules = settings.numbers
        return super()._feed(prompt, settings, *args, **kwargs)
