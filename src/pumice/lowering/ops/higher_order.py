"""PyTorch's operators that hold graphs. A body that changes a tensor in place gives its new value as a result."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from pumice.frontend import private
from pumice.lowering.core.value import Declined
from pumice.lowering.ops.control_flow import Site, cond, map_rows, scan, while_loop

_FORMS: dict[str, Callable[..., list[Any]]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "map_impl": map_rows,
}


def lower(site: Site, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    name = operator.name()
    if name in _FORMS:
        return _FORMS[name](site, *args)
    if not name.startswith("auto_functionalized"):
        raise Declined("has no GPU lowering")
    if not isinstance(args[0], private.HigherOrderOperator) or args[0].name() not in _FORMS:
        raise Declined("is a custom operator")
    return _writing(site, args[0].name(), kwargs)


def _writing(site: Site, name: str, given: Mapping[str, Any]) -> list[Any]:
    """The operator's own results, and then the new value of each tensor that it changes."""
    bases = given["_all_bases"]
    if any(re.search(r"_(slice_dim|stride)$", key) for key in given):
        raise Declined("changes a view that was taken outside it (pass the whole tensor, and take the view inside)")

    def group(prefix: str) -> tuple[list[Any], list[int]]:
        """Some arguments, and the places among them of those that change."""
        items: list[Any] = []
        places = {}
        while (key := f"{prefix}{len(items)}") in given or f"_{key}_base_index" in given:
            if key not in given:
                places[len(items)] = given[f"_{key}_base_index"]
            items.append(given[key] if key in given else bases[places[len(items)]])
        if places and sorted(places.values()) != list(range(len(bases))):
            raise Declined("changes a tensor that it is given twice")
        return items, sorted(places, key=places.__getitem__)

    if name == "cond":
        operands, places = group("operand")
        return cond(_telling(site, places), given["pred"], given["true_fn"], given["false_fn"], operands)
    (inputs, rows), (shared, places) = group("xs"), group("additional_input")
    if name == "map_impl":
        return map_rows(_telling(site, rows), given["f"], inputs, shared)
    initial, _ = group("init" if name == "scan" else "carried_input")
    if len(places) != len(bases):
        raise Declined("changes in place what it carries (clone that first)")
    count, more = len(initial), len(bases)
    telling = _telling(site, [count + len(inputs) + place for place in places])

    def run(module: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """What changes is carried too."""
        changing = dict(zip(places, arguments[count : count + more], strict=True))
        row = arguments[count + more :][: len(inputs)]
        results = telling.run(module, [*arguments[:count], *row, *(changing.get(n, x) for n, x in enumerate(shared))])
        own, finals = results[:-more], results[-more:]
        if module is not given.get("cond_fn"):
            return [*own[:count], *finals, *own[count:]]
        if finals != list(changing.values()):
            raise Declined("changes a tensor in its condition (do that in its body)")
        return own

    if name == "while_loop":
        return while_loop(replace(site, run=run), given["cond_fn"], given["body_fn"], [*initial, *bases], shared)
    results = scan(replace(site, run=run), given["combine_fn"], [*initial, *bases], inputs, shared)
    return [*results[:count], *results[count + more :], *results[count : count + more]]


def _telling(site: Site, places: Sequence[int]) -> Site:
    """Its bodies also give what has become of some of their arguments."""

    def run(module: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        results, inputs = site.run(module, arguments), module.graph.find_nodes(op="placeholder")
        return [*results, *(site.values[inputs[place]] for place in places)]

    return replace(site, run=run)
