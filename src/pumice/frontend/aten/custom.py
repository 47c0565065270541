"""What `pumice.register` has been told: for some operators, a PyTorch function to trace in their place.

PyTorch applies a table of decompositions after functionalization, so those must change nothing in place, and cannot
serve an operator that does. A rule is followed just before it, and so may do whatever a model may.
"""

import os
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError, first_line
from pumice.frontend import private
from pumice.frontend.aten.operators import aten
from pumice.frontend.aten.shapes import SYMBOLIC
from pumice.weights.references import in_memory

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))
_lock = threading.RLock()


@dataclass(frozen=True, eq=False)
class Rule:
    op: Any
    function: Callable[..., Any]
    name: str  # As in "the decomposition of my.op.default that was registered at model.py:12".

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The function is given every argument, since the dispatcher leaves out those at their defaults."""
        schema = private.schema(self.op)
        given = arguments_of(self.op, args, kwargs)
        named = {x.name: given[x.name] for x in schema.arguments if x.kwarg_only}
        try:
            results = self.function(*(value for name, value in given.items() if name not in named), **named)
        except LoweringError:
            raise
        except RecursionError:
            raise LoweringError(f"{self.name} calls the operator itself. Say it in terms of others.") from None
        except Exception as error:
            frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_LIBRARIES)]
            place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
            summary = first_line(error)
            raise LoweringError(f"{self.name} fails{place}. {type(error).__name__}: {summary}") from error
        if not schema.returns:
            return None
        if any(x.alias_info for x in schema.returns):
            return results
        return self._as_declared(results, _predicted(self.op, args, kwargs))

    def _as_declared(self, results: Any, predicted: Any) -> Any:
        """The rest of the model was traced with the operator's own results: fresh tensors, with its strides."""
        leaves = pytree.tree_leaves(results)
        if predicted is None:
            count = len(private.schema(self.op).returns)
            if count > 1 and (not isinstance(results, tuple | list) or len(results) != count):
                raise LoweringError(f"{self.name} must give {count} results, as the operator does.")
            return pytree.tree_map_only(torch.Tensor, lambda x: _fresh(x, [*range(x.dim())]), results)
        wanted, nesting = pytree.tree_flatten(predicted)
        if len(leaves) != len(wanted):
            raise LoweringError(f"{self.name} gives {len(leaves)} results, but the operator gives {len(wanted)}.")
        for number, (got, want) in enumerate(zip(leaves, wanted, strict=True)):
            if isinstance(want, torch.Tensor):
                if _described(got) != _described(want):
                    raise LoweringError(
                        f"{self.name} gives {_described(got)} for result {number}, but the operator gives "
                        f"{_described(want)}."
                    )
                order = [*range(want.dim())]
                leaves[number] = _fresh(got, order if want.is_contiguous() else [*want.dim_order()])
        return pytree.tree_unflatten(leaves, nesting)


RULES: dict[Any, Rule] = {}


def arguments_of(op: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name, in the schema's order."""
    arguments = enumerate(private.schema(op).arguments)
    return {x.name: args[at] if at < len(args) else kwargs.get(x.name, x.default_value) for at, x in arguments}


@contextmanager
def following_rules(decompositions: Mapping[Any, Callable[..., Any]]) -> Iterator[dict[Any, Callable[..., Any]]]:
    """Has this thread's functionalization follow the rules in a table, and gives the rest of the table."""
    rules = {op: rule for op, rule in decompositions.items() if isinstance(rule, Rule)}
    others = {op: function for op, function in decompositions.items() if op not in rules}
    if not rules:
        yield others
        return
    owner, within, faults = threading.get_ident(), list[Any](), list[LoweringError]()

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if threading.get_ident() != owner:
            return usual(mode, op, types, args, kwargs)
        if within:
            with mode:
                args, kwargs = pytree.tree_map_only(_is_real, _as_operator, (args, kwargs))
            if op is aten.lift_fresh.default:
                return args[0]
        if op not in rules:
            return usual(mode, op, types, args, kwargs)
        within.append(op)
        try:
            with mode:
                return rules[op](*args, **(kwargs or {}))
        except LoweringError as error:
            faults.append(LoweringError(str(error)))  # On its way out, PyTorch adds pages to the message.
            raise
        finally:
            within.pop()

    with _lock:
        usual = private.FunctionalTensorMode.__torch_dispatch__
        with (
            mock.patch.object(private.FunctionalTensorMode, "__torch_dispatch__", dispatch),
            _unwrapping(torch.ops.higher_order.auto_functionalized, private.call_on_copies, rules),
            _unwrapping(torch.ops.higher_order.auto_functionalized_v2, private.call_on_copies_v2, rules),
        ):
            try:
                yield others
            except Exception as error:
                if faults:
                    raise faults[-1] from error
                raise


def _unwrapping(wrapper: Any, call_on_copies: Callable[..., Any], rules: Mapping[Any, Rule]) -> Any:
    """In a program that is functional already, an operator that changes its arguments is inside such a wrapper."""
    usual, owner = wrapper.python_key_table[private.FunctionalTensorMode], threading.get_ident()

    def dispatch(mode: Any, op: Any, **kwargs: Any) -> Any:
        if op not in rules or threading.get_ident() != owner:
            return usual(mode, op, **kwargs)
        with mode:
            return call_on_copies(op, **kwargs)

    return mock.patch.dict(wrapper.python_key_table, {private.FunctionalTensorMode: dispatch})


TABLES: dict[str, torch.Tensor] = {}
"""The tensors that rules have made from numbers, or have read from their closures, by digest."""


@torch.library.custom_op("pumice::table", mutates_args=())
def _table(digest: str) -> torch.Tensor:
    return TABLES[digest].clone()


@_table.register_fake
def _(digest: str) -> torch.Tensor:
    return torch.empty(TABLES[digest].shape, dtype=TABLES[digest].dtype)


def _is_real(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter)


def _as_operator(x: torch.Tensor) -> Any:
    """Export cannot add a constant to a program while it decomposes it."""
    with private.disable_current_modes():
        data = x.detach().cpu().clone(memory_format=torch.contiguous_format)
        TABLES.setdefault(digest := f"{in_memory(data).digest} {data.dtype} {[*data.shape]}", data)
    return torch.ops.pumice.table.default(digest)


def _predicted(op: Any, args: Any, kwargs: Any) -> Any:
    """The operator's own results at the example's sizes, without values. None if they cannot be had."""

    def plain(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return torch.empty_strided([*map(plain, x.shape)], [*map(plain, x.stride())], dtype=x.dtype, device="meta")
        if isinstance(x, SYMBOLIC) and x.node.hint is None:
            raise LookupError("it depends on data")
        return x.node.pytype(x.node.hint) if isinstance(x, SYMBOLIC) else x

    if not any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves((args, kwargs))):
        return None
    try:
        with private.disable_current_modes():
            args, kwargs = pytree.tree_map(plain, (args, kwargs))
            return op(*args, **kwargs)
    except Exception:
        return None


def _described(x: Any) -> str:
    if not isinstance(x, torch.Tensor):
        return f"a {type(x).__name__}"
    return f"a {x.dtype} tensor of shape {tuple(n.node.hint if isinstance(n, SYMBOLIC) else n for n in x.shape)}"


def _fresh(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A copy costs nothing once it is lowered."""
    if order == sorted(order):
        return x.clone(memory_format=torch.contiguous_format)
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute([*map(order.index, sorted(order))])
