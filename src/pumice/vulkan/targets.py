"""Targets by name or from a file. None of this needs Vulkan on the machine."""

import functools
import operator
import os
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from pumice.errors import FileFormatError, LoweringError
from pumice.plan.codec import from_json, parse_json
from pumice.plan.families import INTEL, family_of
from pumice.plan.presets import PRESETS
from pumice.plan.target import Feature, Limits, Target
from pumice.vulkan import bindings as vk
from pumice.vulkan.description import Description
from pumice.vulkan.features import usable
from pumice.vulkan.instance import NEWEST_VERSION

_LARGEST_FILE = 64 << 20
_ADVICE = "Make one with `pumice devices --save FILE` or `vulkaninfo --json`."


def find_target(choice: object) -> Target:
    """A preset's name, or the path of what `pumice devices --save` or `vulkaninfo --json` wrote."""
    if isinstance(choice, str) and choice in PRESETS:
        return PRESETS[choice]
    if not isinstance(choice, str | os.PathLike) or not os.path.isfile(choice):
        names = ", ".join(map(repr, ("local", *PRESETS, "desktop")))
        raise LoweringError(f"the target {choice!r} is neither one of {names} nor a device's description. {_ADVICE}")
    try:
        with Path(choice).open("rb") as file:
            return _checked(_read(file.read(_LARGEST_FILE).removeprefix(b"\xef\xbb\xbf")))
    except (FileFormatError, OSError) as error:
        raise FileFormatError(f"{os.fspath(choice)} does not describe a device: {error}. {_ADVICE}") from None


def _read(data: bytes) -> Target:
    document = parse_json(data)
    if isinstance(document, dict) and "name" in document:
        target = from_json(Target, data)
        return target if document.keys() & {"registers", "core"} else _with_budget(target)
    facts: dict[str, Any] = {}
    try:
        _gather(document, facts)
        return Description(facts, NEWEST_VERSION).describe(frozenset(Feature))
    except KeyError as error:
        raise FileFormatError(f"it has no {error}") from None
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise FileFormatError(f"a property has the wrong type ({error})") from None


def _with_budget(target: Target) -> Target:
    """For a description that gives none. Among Intel's GPUs, it lists matrix units only from Xe2 on."""
    narrowest = 16 if target.vendor_id == INTEL and target.matrix_shapes else 0
    if target.vendor_id == INTEL and target.has(Feature.SUBGROUP_PINNING):
        target = replace(target, subgroup_size=16)  # The narrowest that all of them have.
    return family_of(target.vendor_id, target.name, narrowest, software=target.software).budgeted(target)


def _gather(node: Any, facts: dict[str, Any]) -> None:
    """Versions of vulkaninfo nest the same members differently, so they are taken wherever they are."""
    for name, value in node.items() if isinstance(node, dict) else ():
        if name == "devices" and isinstance(value, list) and value:  # As Android's `cmd gpu vkjson` lists them.
            _gather(value[0], facts)
        elif isinstance(value, dict):
            _gather(value, facts)
        else:
            facts.setdefault(name, value if name in ("deviceName", "driverName", "driverInfo") else _number(value))


def _number(value: Any) -> Any:
    if isinstance(value, list):
        is_flags = all(isinstance(item, str) for item in value)
        return functools.reduce(operator.or_, map(_number, value), 0) if is_flags else list(map(_number, value))
    if isinstance(value, str):
        if value.isdigit() or value.startswith("0x"):
            return int(value, 16 if value.startswith("0x") else 10)
        known = vars(vk).get(value.removeprefix("VK_"))
        return known if isinstance(known, int) else 0
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _checked(target: Target) -> Target:
    limits, width = target.limits, target.subgroup_size or 1
    if target.vulkan < (1, 1):
        raise FileFormatError("it is older than Vulkan 1.1")
    if not isinstance(target.name, str) or not all(type(limit) is int for limit in astuple(limits)):
        raise FileFormatError("its name or a limit has the wrong type")
    if (
        min(*astuple(limits), *astuple(target.core), target.cores, target.registers) < 1
        or limits.bindings < Limits.bindings
    ):
        raise FileFormatError(f"it has fewer than {Limits.bindings} bindings, or a limit that is not positive")
    if limits.offset_alignment.bit_count() != 1 or width.bit_count() != 1 or not 0 < width <= 128:
        raise FileFormatError("its offset alignment or subgroup size is not a power of two that Vulkan allows")
    if usable(target.features) != target.features or target.has(Feature.MATRIX) != bool(target.matrix_shapes):
        raise FileFormatError("its matrix features and shapes do not go together")
    return target
