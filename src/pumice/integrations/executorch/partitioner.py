"""Says which of a program's operators become Pumice's blobs."""

import contextlib
import inspect
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from executorch.exir.delegate import executorch_call_delegate
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from pumice import collecting, progress
from pumice.errors import LoweringError, PumiceWarning
from pumice.frontend import private
from pumice.frontend.aten.origins import names_operator, operator_name, origin_of, traced_from
from pumice.frontend.constants.folding import is_pure
from pumice.integrations.executorch.backend import PumiceBackend
from pumice.integrations.executorch.dialect import in_aten, plain, quantizes
from pumice.integrations.executorch.options import Settings
from pumice.integrations.executorch.regions import gives_tensors, regions, with_parts
from pumice.integrations.executorch.support import Support
from pumice.integrations.executorch.whole import METHOD, Whole
from pumice.lowering.core.registry import LOWERINGS

_TAG = "delegation_tag"


class PumicePartitioner(Partitioner):  # type: ignore[misc]
    """Claims every operator that Pumice lowers, and leaves the rest to the next partitioner.

    Args:
        compile_options: A dict of the options below, or of `VulkanPartitioner`'s.
        operator_blocklist: Operators to leave, as Edge or ATen operators or by name.
        operator_allowlist: If given, the only operators to claim.
        nn_module_blocklist: Parts of the names of classes, whose modules' operators are left.
        nn_module_allowlist: If given, only the operators of such modules are claimed.
        options: `precision`, `quantize`, `keep_fp32`, `targets`, `storage`, `tune` and `device`, as for
            `pumice.compile`. The default targets are "android15" and "android", so the file runs on any Vulkan GPU.
    """

    def __init__(
        self,
        compile_options: Mapping[str, Any] | None = None,
        operator_blocklist: Iterable[object] | None = None,
        operator_allowlist: Iterable[object] | None = None,
        nn_module_blocklist: Iterable[str] | None = None,
        nn_module_allowlist: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._settings = Settings.of({**(compile_options or {}), **options})
        self._support = Support(self._settings.options)
        lists = (
            (_is_one_of, False, operator_blocklist),
            (_is_one_of, True, operator_allowlist),
            (_is_inside, False, nn_module_blocklist),
            (_is_inside, True, nn_module_allowlist),
        )
        given = ((test, wanted, [x] if isinstance(x, str) else list(x)) for test, wanted, x in lists if x is not None)
        self._lists = [(test, wanted, names) for test, wanted, names in given if wanted or names]
        self._waiting: set[Whole] = set()
        self._changed, self._inside, self._outside = set[str](), set[str](), set[str]()  # Buffers, over all methods.

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        if not self._lists and _goes_first(self):
            with contextlib.suppress(LoweringError), collecting.seldom(), progress.task("Compiling"):
                self._waiting.add(whole := Whole(exported_program, self._settings.options))
                return whole.folded()
        return exported_program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[fx.Node], bool] | None]:
        wanted = list(dict.fromkeys(node.target for node in ep.graph.nodes if _is_better_whole(node)))
        return (
            wanted,
            lambda node: (
                node.graph is ep.graph
                and node.target in wanted
                and self._is_allowed(node)
                and not self._support.refusal(node)
            ),
        )

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        edge, graph = exported_program, in_aten(exported_program.graph_module).graph
        own = dict(zip(graph.nodes, edge.graph.nodes, strict=True))
        signature = edge.graph_signature
        arguments = [x for x in graph.find_nodes(op="placeholder") if own[x].name in signature.user_inputs]
        states = [
            x for x in own if signature.inputs_to_buffers.get(own[x].name) in signature.buffers_to_mutate.values()
        ]
        with collecting.seldom():
            claimed = self._claims(own, {*arguments, *states})
        tags = {}
        for number, nodes in enumerate(regions(graph, claimed, arguments)):
            tags[tag := f"pumice{number}"] = DelegationSpec(PumiceBackend.__name__, self._settings.specs())
            for node in nodes:
                own[node].meta[_TAG] = tag
                if whole := Whole.called_by(node):
                    own[node].meta["pumice"] = whole  # From now on the lowered module keeps it alive.
                    self._waiting.discard(whole)
                    self._changed |= whole.changed
                    self._inside |= whole.buffers
        tag_constant_data(edge)
        self._place_buffers(edge)
        return PartitionResult(edge, tags)

    def _is_allowed(self, node: fx.Node) -> bool:
        return not gives_tensors(node) or all(test(node, names) == wanted for test, wanted, names in self._lists)

    def _claims(self, own: Mapping[fx.Node, fx.Node], varying: set[fx.Node]) -> set[fx.Node]:
        """Warns of the calls that do not lower."""
        calls = [x for x in own if x.op == "call_function" and x.target is not operator.getitem]
        for node in own:
            is_fixed = node.op == "placeholder" or is_pure(node) or quantizes(node)
            if not is_fixed or not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
        allowed = [x for x in calls if x.target is not executorch_call_delegate and self._is_allowed(own[x])]
        refusals = {x: None if x.target is METHOD else self._support.refusal(x) for x in allowed}
        claimed = with_parts(own, {x for x in allowed if not refusals[x]})
        for node in (x for x in reversed(allowed) if x not in varying):
            readers = [x in claimed for x in node.users if x.op != "output"]
            if refusals[node] and node.users and claimed.issuperset(node.users):
                claimed.add(node)  # It is worked out while compiling.
            elif readers and not any(readers) and _prepares_a_weight(node):
                claimed.discard(node)  # The next backend looks for it there.
        if left := [x for x in allowed if refusals[x] and x not in claimed]:
            reasons = list(dict.fromkeys(_explained(x, refusals[x]) for x in left))
            more = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
            message = f"Pumice leaves {len(left)} operator(s) to ExecuTorch: {'; '.join(reasons[:3])}{more}."
            warnings.warn(message, PumiceWarning, stacklevel=2)
        return claimed

    def _place_buffers(self, edge: ExportedProgram) -> None:
        """A buffer that changes stays on the device if one blob does all that concerns it."""
        signature = edge.graph_signature
        returned: Any = edge.graph.output_node().args[0]
        specs = zip(signature.output_specs, returned, strict=True)
        finals = {spec.target: value for spec, value in specs if spec.kind is OutputKind.BUFFER_MUTATION}
        # A blob that gave nothing but its state would be taken for dead code.
        others = (x for x in edge.graph.nodes if x.op == "call_function" and x not in finals.values())
        giving = {x.meta.get(_TAG) for x in others if any(y.meta.get(_TAG) != x.meta.get(_TAG) for y in x.users)}
        for node in edge.graph.find_nodes(op="placeholder"):
            if (name := signature.inputs_to_buffers.get(node.name)) is None:
                continue
            tags = {user.meta.get(_TAG) for user in node.users}
            if (final := finals.get(name)) is not None:
                tags |= {x.meta.get(_TAG) for x in (final, *final.users) if x.op != "output"}
                tags = tags if len(tags) == 1 and tags <= giving and returned.count(final) == 1 else {None}
                self._changed.add(name)
                # Without et_init_buffer, a file does not hold the first value.
                node.meta |= {"et_init_buffer": True} if tags == {None} else {_TAG: next(iter(tags))}
            self._inside |= {name} if tags - {None} else set()
            self._outside |= {name} if None in tags else set()
        if torn := sorted(self._changed & self._inside & self._outside):
            warnings.warn(
                f"The buffer {torn[0]} is inside a Pumice blob in one method and outside in another, so those do not "
                "see each other's changes to it. Let every operator that touches it lower, or pass it as an argument.",
                PumiceWarning,
                stacklevel=2,
            )
            self._outside.difference_update(torn)


def _goes_first(partitioner: Partitioner) -> bool:
    """Whether no pass or other partitioner is meant to see the operators before it. Only its caller's caller knows."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "to_edge_transform_and_lower":
        frame = frame.f_back
    given = frame.f_locals if frame else {}
    by_method = given.get("partitioner")
    if given.get("transform_passes") or not isinstance(by_method, dict):
        return False
    return all(each[0] is partitioner for each in by_method.values() if partitioner in each)


def _is_better_whole(node: fx.Node) -> bool:
    """Whether it has a lowering of its own, though ExecuTorch would take it apart, and can be asked not to."""
    op = node.target
    if not isinstance(op, private.OpOverload) or op.namespace != "aten" or op not in LOWERINGS:
        return False
    if "attention" in op.name():  # Held back, it gets other strides than the views after it were traced for.
        return False
    if op.is_view or {torch.Tag.core, torch.Tag.view_copy, torch.Tag.pointwise} & set(op.tags):
        return False
    return bool(node.args) and all(
        isinstance(x, fx.Node) and isinstance(x.meta.get("val"), torch.Tensor) for x in (node, node.args[0])
    )


def _prepares_a_weight(node: fx.Node) -> bool:
    return quantizes(node) or torch.Tag.view_copy in getattr(node.target, "tags", ())


def _explained(node: fx.Node, refusal: str | None) -> str:
    """A refusal names the first call of its kind, or a part of one."""
    return refusal if refusal and str(origin_of(node).op) in refusal else f"{origin_of(node)}, since {refusal}"


def _is_one_of(node: fx.Node, choices: Sequence[object]) -> bool:
    """The pieces of an operator that was decomposed count as it."""
    names = (operator_name(plain(node.target)), *traced_from(node.meta.get("from_node") or ()))
    return any(names_operator(plain(choice), name) for choice in choices for name in names)


def _is_inside(node: fx.Node, choices: Sequence[object]) -> bool:
    classes = [str(kind) for _, kind in (node.meta.get("nn_module_stack") or {}).values()]
    return any(str(choice) in kind for choice in choices for kind in classes)
