"""Finds the branches and loops that ExecuTorch wrote as jumps. It writes only `cond`, `map` and `scan`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pumice.errors import LoweringError
from pumice.frontend.pte.flat import damaged
from pumice.frontend.pte.model import Call, DelegateCall, Free, Instruction, Jump, Method, Move

_DEEPEST = 24


@dataclass(frozen=True)
class Branch:
    condition: int
    sides: "tuple[Block, Block]"  # Each ends by moving its results to the same values.
    results: tuple[int, ...]


@dataclass(frozen=True)
class Loop:
    rows: tuple[Move, ...]  # From each tensor that it goes along, to the value that holds a row of it.
    starts: tuple[Move, ...]  # To each value that it carries: before the first turn,
    carries: tuple[Move, ...]  # and after each.
    stacks: tuple[Move, ...]  # From each row that it makes, to the tensor of them all.
    body: "Block"


Block: TypeAlias = Sequence[Call | DelegateCall | Move | Branch | Loop]


def structured(method: Method) -> Block:
    return _block(method, 0, len(method.instructions), 0)


def _block(method: Method, start: int, end: int, depth: int) -> Block:
    if depth > _DEEPEST:
        raise damaged("its branches and loops nest too deeply")
    code, at = method.instructions, start
    ends = {
        x.destination: n for n, x in enumerate(code[start:end], start) if isinstance(x, Jump) and x.destination <= n
    }
    found: list[Call | DelegateCall | Move | Branch | Loop] = []
    while at < end:
        instruction = code[at]
        if at in ends:
            found.append(_loop(method, found, at, ends[at], depth))
            at = ends[at] + 2  # What follows puts its counter back to zero.
        elif isinstance(instruction, Jump):
            middle = instruction.destination
            skip = code[middle - 1] if at + 1 < middle <= end else None
            if not isinstance(skip, Jump) or not middle <= skip.destination <= end:
                raise _unknown()
            sides = _block(method, at + 1, middle - 1, depth + 1), _block(method, middle, skip.destination, depth + 1)
            results, others = (tuple(x.target for x in side if isinstance(x, Move)) for side in sides)
            if results != others:
                raise _unknown()
            found.append(Branch(instruction.condition, sides, results))
            at = skip.destination
        else:
            found += [] if isinstance(instruction, Free) else [instruction]
            at += 1
    return found


def _loop(
    method: Method, before: list[Call | DelegateCall | Move | Branch | Loop], first: int, jump: int, depth: int
) -> Loop:
    """It takes from `before` the copies that start what is carried."""
    code = method.instructions
    counting = [
        _arguments(x, f"executorch_prim.{name}.Scalar", 3)
        for name, x in zip(("add", "eq", "", "sub"), code[max(jump - 2, first) : jump + 2], strict=False)
        if name
    ]
    if len(counting) != 3 or not all(counting):
        raise _unknown()
    counter, end = counting[0][0], jump - 2
    rows, stacks, starts, carries = [], [], [], []
    while (given := _arguments(code[first], "aten.select_copy.int_out", 5)) and given[2] == counter:
        rows.append(Move(given[0], given[4]))
        first += 1
    while end > first and (given := _arguments(code[end - 1], "executorch_prim.et_copy_index.tensor", 3)):
        stacks.append(Move(given[1], given[0]))
        end -= 1
    while end > first and before:
        given, start = (_arguments(x, "aten.copy_.default", 4) for x in (code[end - 1], before[-1]))
        if not given or not start or given[0] != start[0]:
            break
        starts.append(Move(start[1], start[0]))
        carries.append(Move(given[1], given[0]))
        before.pop()
        end -= 1
    length = _arguments(before[-1], "aten.sym_size.int", 3) if before else ()
    if not rows or not length or (length[0], length[2]) != (rows[0].source, counting[1][1]):
        raise _unknown()
    return Loop(tuple(rows), tuple(starts), tuple(carries), tuple(stacks), _block(method, first, end, depth + 1))


def _arguments(instruction: Instruction | Branch | Loop, operator: str, count: int) -> tuple[int, ...]:
    """None, unless it is such a call."""
    if isinstance(instruction, Call) and instruction.operator == operator and len(instruction.arguments) == count:
        return instruction.arguments
    return ()


def _unknown() -> LoweringError:
    return LoweringError(
        "it has jumps that are not those of torch.cond, map or scan, so it is corrupt or from a newer ExecuTorch. "
        "Compile the model itself with pumice.compile(model, example_inputs)."
    )
