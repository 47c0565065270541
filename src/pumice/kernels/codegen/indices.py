"""How Slang spells index expressions."""

from collections.abc import Callable

from pumice.errors import LoweringError
from pumice.ir.index import INT32_MAX, Atom, Binary, Div, Index, Max, Min, terms
from pumice.ir.index_ranges import known_le


def spell_size(index: Index, atom: Callable[[Atom], str]) -> str:
    """A polynomial, given a name for each of its atoms."""
    if any(not -INT32_MAX - 1 <= coefficient <= INT32_MAX for _, coefficient in terms(index)):
        raise LoweringError(f"a kernel would have to count past 32 bits, to {index}. Use smaller tensors.")
    parts = [
        " * ".join([*map(atom, atoms), *([str(coefficient)] if coefficient != 1 or not atoms else [])])
        for atoms, coefficient in terms(index)
    ]
    return " + ".join(parts) or "0"


def spell_binary(atom: Binary, left: str, right: str) -> str:
    if isinstance(atom, Min | Max):
        return f"{type(atom).__name__.lower()}({left}, {right})"
    if isinstance(atom.right, int) and atom.right.bit_count() == 1:
        return f"({left}) >> {atom.right.bit_length() - 1}" if isinstance(atom, Div) else f"({left}) & {atom.right - 1}"
    # Vulkan leaves the remainder of a negative number undefined, and unsigned division is cheaper anyway.
    if known_le(0, atom.left):
        return f"int(uint({left}) {'/' if isinstance(atom, Div) else '%'} uint({right}))"
    quotient = f"select({left} < 0, ~int(uint(~({left})) / uint({right})), int(uint({left}) / uint({right})))"
    return quotient if isinstance(atom, Div) else f"{left} - {quotient} * ({right})"
