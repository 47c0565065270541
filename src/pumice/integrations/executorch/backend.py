"""Compiles what the partitioner claimed.

All the regions of a file are the methods of one Pumice program, so they share weights and state. That program goes into
the file's named data, once, and each blob only says where to find it: see `_reference`.
"""

import hashlib
import tempfile
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from pumice import collecting, progress
from pumice.compiler import build_captured, decompositions
from pumice.errors import PumiceWarning
from pumice.frontend.aten.origins import check_choices
from pumice.frontend.tracing.tracer import Trace
from pumice.frontend.variants import capture_with_variants
from pumice.integrations.executorch.options import Settings
from pumice.integrations.executorch.retracing import retraced
from pumice.integrations.executorch.whole import Whole
from pumice.options import Options
from pumice.plan.container import write_bundle
from pumice.plan.model import Bundle


@dataclass(frozen=True, eq=False)
class _Region:
    method: str
    number: int
    edge: ExportedProgram

    @property
    def name(self) -> str:
        return f"{self.method}.{self.number}"

    @property
    def call(self) -> Any:
        """The node that stands for a whole method, if that is what this is."""
        return next((node for node in self.edge.graph.nodes if "pumice" in node.meta), None)

    @property
    def whole(self) -> Whole | None:
        return self.call.meta["pumice"] if self.call else None

    @property
    def changed(self) -> set[str]:
        return self.whole.changed if self.whole else set(self.edge.graph_signature.buffers_to_mutate.values())

    def places(self) -> list[int]:
        """Where each of the compiled method's inputs, and then each output, is among the delegate's arguments."""
        signature = self.edge.graph_signature
        if not self.whole:
            return list(range(len(signature.user_inputs) + len(signature.user_outputs)))
        inputs = self.edge.graph.find_nodes(op="placeholder")
        returned: Any = self.edge.graph.output_node().args[0]
        outputs = sorted((x.args[1], place) for place, x in enumerate(returned, len(inputs)) if x.args[1])
        return [*map(inputs.index, self.call.args[0]), *(place for _, place in outputs)]


class PumiceBackend(BackendDetails):  # type: ignore[misc]
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: Sequence[CompileSpec]
    ) -> ExportedProgram:
        """It is not changed, and only a buffer's address tells which methods share it."""
        return edge_program

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: Sequence[CompileSpec]) -> PreprocessResult:
        return PumiceBackend.preprocess_multimethod({"forward": [edge_program]}, {"forward": [compile_specs]})[
            "forward"
        ][0]

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: Mapping[str, Sequence[ExportedProgram]],
        compile_specs: Mapping[str, Sequence[Sequence[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        regions = [_Region(name, number, x) for name, each in edge_programs.items() for number, x in enumerate(each)]
        alike: dict[Settings, list[_Region]] = {}
        for region in regions:
            alike.setdefault(Settings.from_specs(compile_specs[region.method][region.number]), []).append(region)
        _warn_of_separate_state(list(alike.values()))
        results: dict[_Region, PreprocessResult] = {}
        for settings, group in alike.items():
            with collecting.seldom(), progress.task("Compiling"):
                bundle = _compiled(group, settings.options)
            keys, store = _stored(bundle, settings.external_bytes)
            for region, method in zip(group, bundle.plans[0].methods, strict=True):
                blob = _reference(method.name, region.places(), keys)
                results[region] = PreprocessResult(blob, data_store_output=store.get_named_data_store_output())
        return {name: [results[x] for x in regions if x.method == name] for name in edge_programs}


def _compiled(regions: Sequence[_Region], options: Options) -> Bundle:
    traces = {x.name: Trace(x.whole.source) if x.whole else retraced(x.edge) for x in regions}
    check_choices((trace.program for trace in traces.values()), options)
    if len(regions) == 1 and regions[0].whole:
        return regions[0].whole.bundle
    table = decompositions(options)
    return build_captured([capture_with_variants(name, x, table) for name, x in traces.items()], options).bundle


def _stored(bundle: Bundle, external_bytes: int | None) -> tuple[list[str], NamedDataStore]:
    """The keys of the pieces of its .pumice file, in order."""
    with tempfile.TemporaryDirectory() as folder:
        write_bundle(bundle, path := Path(folder, "program.pumice"))
        data = path.read_bytes()
    store, name, step = NamedDataStore(), hashlib.sha256(data).hexdigest()[:16], external_bytes or len(data)
    pieces = {f"pumice_{name}_{start // step}": data[start : start + step] for start in range(0, len(data), step)}
    for key, piece in pieces.items():
        store.add_named_data(key, piece, external_tag=key if external_bytes else None)
    return list(pieces), store


def _reference(method: str, places: Sequence[int], keys: Sequence[str]) -> bytes:
    """A blob: the method's name, its places in decimal, and each key, all ended by a zero byte; then their CRC-32."""
    text = "".join(f"{field}\0" for field in (method, " ".join(map(str, places)), *keys)).encode()
    return text + zlib.crc32(text).to_bytes(4, "little")


def _warn_of_separate_state(groups: Sequence[Sequence[_Region]]) -> None:
    changed = [{name for region in group for name in region.changed} for group in groups]
    for group, own in zip(groups, changed, strict=True):
        held = {name for x in group for name in (x.whole.buffers if x.whole else x.edge.graph_signature.buffers)}
        if apart := sorted(held & {name for other in changed if other is not own for name in other}):
            message = f"Methods with different options each keep their own {apart[0]}. To share it, give them the same."
            warnings.warn(message, PumiceWarning, stacklevel=3)
            return
