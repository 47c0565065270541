"""Notes what Python code asks of dynamic sizes while it is traced.

The tracer takes every dynamic size to be 2 or more, so it answers `n == 1` by itself and records no guard.
"""

import functools
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch

from pumice.frontend import private
from pumice.frontend.aten import expansions
from pumice.frontend.aten.shapes import SYMBOLIC, Point, evaluate, expression

_QUESTIONS: dict[str, Callable[[Any, Any], Any]] = {
    **{f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "__sym_max__": max,
    "__sym_min__": min,
}
_lock = threading.RLock()


def _within_pytorch(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.dirname(torch.__file__), *path.split("/")) for path in paths)


_PYTORCH = _within_pytorch("")
_GO_BETWEENS = _within_pytorch("__init__.py", "_export/non_strict_utils.py", "fx/experimental/sym_node.py")
_MODEL_CODE = _within_pytorch("nn/", "functional.py", "_tensor.py", "distributions/", "ao/", "_dynamo/utils.py")
_DECOMPOSITIONS = _within_pytorch("_refs/", "_decomp/")
_SHAPE_HELPERS = re.compile("broadcast|expand|reshape|view|contiguous")  # A size of 1 only lets these save work.
_SHAPE_RULES = _within_pytorch("_subclasses/fake_tensor.py")


@dataclass(frozen=True, eq=False)
class Decision:
    question: Callable[[Any, Any], Any]
    operands: tuple[Any, Any]
    answer: Any
    source: str  # "file.py:line"
    asked: frozenset[Any] = frozenset()  # Its symbols at the time. An equality that holds leaves fewer of them.

    @property
    def symbols(self) -> frozenset[Any]:
        return frozenset().union(*(expression(x).free_symbols for x in self.operands))

    @property
    def relation(self) -> Any:
        """What the graph assumes for it, if it was a comparison that the example decides."""
        if not isinstance(self.answer, torch.SymBool) or self.answer.node.hint is None:
            return sympy.true
        return expression(self.answer) if self.answer.node.hint else sympy.Not(expression(self.answer))

    def holds(self, point: Point, example: Point) -> bool:
        """Whether the tracer's answer, which it gave at the example, is also the one at the point."""
        truth = self.question(*(evaluate(expression(x), point) for x in self.operands))
        is_number = self.question in (max, min)  # Which is traced on, as a function of the sizes.
        return bool(truth == evaluate(expression(self.answer), point if is_number else example))


def is_model_code(frame: FrameType) -> bool:
    """As opposed to PyTorch's tracing machinery. The layers that PyTorch provides are part of a model."""
    file = frame.f_code.co_filename
    return not file.startswith(_PYTORCH) or file.startswith(_MODEL_CODE)


def is_decomposition(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_rule = file.startswith(_DECOMPOSITIONS) or not file.startswith((*_PYTORCH, "<"))
    # There the graph's own comparisons are traced again, such as a branch's, which assume nothing.
    return is_rule and file != expansions.__file__ and not _SHAPE_HELPERS.search(frame.f_code.co_qualname)


@contextmanager
def overriding(cls: type, members: Mapping[str, Any]) -> Iterator[None]:
    """Gives a class other members for a while. They must leave other threads' calls as they were."""
    with _lock:
        usual = {name: vars(cls)[name] for name in members if name in vars(cls)}
        for name, member in members.items():
            setattr(cls, name, member)
        try:
            yield
        finally:
            for name in members:
                setattr(cls, name, usual[name]) if name in usual else delattr(cls, name)


@contextmanager
def watching(counts: Callable[[FrameType], bool]) -> Iterator[list[Decision]]:
    """Collects the questions of the code that counts, each once."""
    decisions: list[Decision] = []
    seen: set[object] = set()
    owner = threading.get_ident()

    def noting(usual: Callable[[Any, Any], Any], question: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        @functools.wraps(usual)
        def ask(a: Any, b: Any) -> Any:
            answer, frame = usual(a, b), sys._getframe(1)
            while frame.f_back and frame.f_code.co_filename.startswith(_GO_BETWEENS):
                frame = frame.f_back
            numbers = isinstance(b, (int, float, *SYMBOLIC)) and answer is not NotImplemented
            if numbers and threading.get_ident() == owner and counts(frame) and not _predicts_a_shape(frame):
                if (key := (question, expression(a), expression(b))) not in seen:
                    source = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
                    asked = frozenset(key[1].free_symbols | key[2].free_symbols)
                    decisions.append(Decision(question, (a, b), answer, source, asked))
                seen.add(key)
            return answer

        return ask

    def members(cls: type) -> dict[str, Any]:
        with _lock:
            return {name: noting(getattr(cls, name), question) for name, question in _QUESTIONS.items()}

    with overriding(torch.SymInt, members(torch.SymInt)), overriding(torch.SymFloat, members(torch.SymFloat)):
        yield decisions


def choosing_symbolically() -> AbstractContextManager[object]:
    """Export follows `max` and `min` of integers that depend on sizes. Of such floats it assumes the example's order.

    The larger of an upsampler's two scales would so split a UNet's sizes into two paths at each of its levels.
    """
    usual = private.tensor_min_max

    def choose(*args: Any, real_callable: Any, tensor_callable: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and all(isinstance(x, torch.SymFloat) for x in args):
            return torch.sym_max(*args) if tensor_callable is torch.maximum else torch.sym_min(*args)
        return usual(*args, real_callable=real_callable, tensor_callable=tensor_callable, **kwargs)

    return mock.patch.object(private.non_strict_utils, usual.__name__, choose)


def _predicts_a_shape(frame: FrameType | None) -> bool:
    """What is asked inside an operator leaves no mark on the graph, but only on the shapes, which can be checked."""
    while frame and not frame.f_code.co_filename.startswith(_SHAPE_RULES):
        frame = frame.f_back
    return frame is not None
