"""Draws a program: its Python source, its weights and state, and the calls to make."""

import ast
import random
import warnings
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

from fuzz.steps import STEPS
from fuzz.themes import FOLLOWERS, THEMES, Theme

_LARGEST_VALUE = 2048  # Halves hold every whole number up to here.
_MOST_ELEMENTS = 400_000
_ATTEMPTS = 200


@dataclass(frozen=True)
class Variable:
    name: str
    shape: tuple[int, ...]  # In the first call.
    kind: str
    exact: bool = True

    @property
    def rank(self):
        return len(self.shape)

    def __str__(self):
        return self.name


@dataclass
class Program:
    theme: Theme
    lines: list[str] = field(default_factory=list)
    results: list[Variable] = field(default_factory=list)
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    calls: list[tuple[torch.Tensor, ...]] = field(default_factory=list)  # The first is the example.
    bounds: tuple[int, int] | None = None  # Of the rows, if they are dynamic.
    largest: int = 0  # The bytes of its largest tensor.
    loudest: float = 1  # The greatest magnitude of any value that is rounded, or that one is made of.

    def source(self, results=None):
        body = [*self.lines, f"return {results or ', '.join(map(str, self.results))},"]
        return "def forward(self, x0, x1):\n" + "".join(f"    {line}\n" for line in body)

    def module(self, results=None):
        exec(compile(self.source(results), "drawn.py", "exec"), scope := {"torch": torch, "F": F})
        module = type("Drawn", (nn.Module,), {"forward": scope["forward"]})()
        for name, data in self.buffers.items():
            module.register_buffer(name, data.clone())
        return module.eval()


def copies(call):
    return [x.clone() for x in call]


class Draft:
    """What a step may ask for."""

    def __init__(self, seed):
        self._random, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.choice = self._random.choice
        self.program = Program(theme := self.choice(THEMES))
        self._shape = self.choice(theme.shapes)
        rows = self._shape[0]
        self.capacity, sizes = rows, [rows, rows]
        if self.chance(theme.dynamic):
            self.capacity, sizes[1] = rows + self.choice([5, 8]), rows + self.choice([2, 4, 3])
            self.program.bounds = self.choice([0, 0, 1]), self.capacity
        self.program.calls = list(map(self._inputs, sizes))
        self._variables = [Variable(name, self._shape, "input") for name in ("x1", "x0")]
        self._read: list[Variable] = []

    def chance(self, probability):
        return self._random.random() < probability

    def dim(self, x):
        return self._random.randrange(x.rank)

    def other(self, among=None):
        self._read.append(chosen := self.choice(among or self._variables))
        return chosen

    def like(self, x):
        return self.other([y for y in self._variables if y.shape == x.shape])

    def weight(self, *shape):
        return self._buffer("w", shape)

    def state(self, *shape):
        """Often one that is in use already, so that it has several readers and writers."""
        held = [name for name, data in self.program.buffers.items() if name[0] == "s" and data.shape == shape]
        return f"self.{self.choice(held)}" if held and self.chance(0.6) else self._buffer("s", shape)

    def _buffer(self, prefix, shape):
        if torch.Size(shape).numel() > _MOST_ELEMENTS:
            raise ValueError("too large")
        name = f"{prefix}{len(self.program.buffers)}"
        self.program.buffers[name] = self._numbers(shape)
        return f"self.{name}"

    def _numbers(self, shape):
        return torch.randint(-1, 2, shape, generator=self._generator).float()

    def _inputs(self, rows):
        return tuple(self._numbers((rows, *self._shape[1:])) for _ in range(2))

    def finish(self):
        program, length, unread = self.program, self._random.randint(3, 8), {}
        for _ in range(_ATTEMPTS):
            if len(program.lines) < length and (made := self._try_a_step()):
                unread = dict.fromkeys([*(x for x in unread if x not in self._read), *made])
        # Whatever nothing reads is a result, so no step is dead. Some of the rest are too, which fusion must respect.
        program.results = [x for x in self._variables[2:] if x in unread or self.chance(0.15)]
        if program.bounds:
            for rows in (1, 0, 2, self.capacity, 1):
                if rows >= program.bounds[0] and self._values([*program.calls, call := self._inputs(rows)]):
                    program.calls.append(call)
        return program

    def _try_a_step(self):
        program, self._read = self.program, []
        lines, buffers = list(program.lines), dict(program.buffers)
        opening = dict.fromkeys(program.theme.opening[len(lines) :][:1], 1)
        x = self.other(self._variables[-1:] if opening or self.chance(0.75) else None)
        odds = opening or FOLLOWERS.get(x.kind, FOLLOWERS["other"])
        (kind,) = self._random.choices(list(odds), list(odds.values()))
        step = self.choice([step for step in STEPS if step.kind == kind])
        try:
            text = step.write(self, x)
        except (IndexError, ValueError):
            text = None
        exact = all(y.exact for y in self._read)
        if text and (exact or step.tolerant):
            tree = ast.parse(text, mode="eval").body
            count = len(tree.elts) if isinstance(tree, ast.Tuple) else 1
            names = [f"v{len(self._variables) + number}" for number in range(count)]
            program.lines.append(f"{', '.join(names)} = {text}")
            if values := self._values(program.calls, names):
                shapes = (tuple(value.shape) for value in values[-count:])
                made = [Variable(*pair, kind, exact and step.exact) for pair in zip(names, shapes, strict=True)]
                self._variables += made
                return made
        program.lines, program.buffers = lines, buffers
        return None

    def _values(self, calls, fresh=()):
        """Every variable in the first call, if all the calls run and stay small."""
        program, names = self.program, [*map(str, self._variables), *fresh]
        module = program.module(", ".join(names))
        try:
            with warnings.catch_warnings(action="ignore"):
                found = [[x.clone() for x in module(*copies(call))] for call in calls]
        except (RuntimeError, IndexError, ValueError, AttributeError, NotImplementedError):
            return None
        values = [x for results in found for x in results if x.numel()]
        loudest = max(x.float().abs().max().nan_to_num(torch.inf).item() for x in values)
        full = all(x.numel() and x.dim() for x in found[0])
        if not full or loudest > _LARGEST_VALUE or max(x.numel() for x in values) > _MOST_ELEMENTS:
            return None
        program.largest = max(x.nbytes for x in [*values, *program.buffers.values()])
        program.loudest = max(loudest, 1)
        return found[0]


def draw(seed):
    with torch.no_grad():
        return Draft(seed).finish()
