"""The passes, in order. A stage in the list says whose rules the passes after it must leave true."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from functools import partial

from pumice.errors import LoweringError
from pumice.ir.control import Stages, with_segments
from pumice.ir.forms import OncePerForm
from pumice.ir.graph import Graph, HostNode, Node, Signature, Stage
from pumice.ir.verify import InvalidGraph, verify
from pumice.options import Options
from pumice.passes.buffers.in_place import checks_first, commit_state, protect_bases
from pumice.passes.buffers.layout import lay_out
from pumice.passes.buffers.limits import split_large_tensors, stage_inputs
from pumice.passes.fusion.concatenations import write_parts_in_place
from pumice.passes.fusion.epilogues import merge_epilogues
from pumice.passes.fusion.inlining import inline_producers
from pumice.passes.fusion.rotations import merge_rotations
from pumice.passes.fusion.siblings import merge_gated_products, merge_sibling_products
from pumice.passes.fusion.side_by_side import merge_side_by_side
from pumice.passes.fusion.split_k import split_deep_products
from pumice.passes.fusion.statistics import merge_statistics
from pumice.passes.fusion.vectors import fold_norms
from pumice.passes.graph.attention import expand_softmax, recognise_attention
from pumice.passes.graph.cropping import crop_to_what_is_read
from pumice.passes.graph.extents import keep_stores_inside
from pumice.passes.graph.key_bounds import bound_keys, unbound_few_keys
from pumice.passes.graph.long_reductions import split_long_reductions
from pumice.passes.graph.mixed_training import copy_master_weights, store_results_as_half
from pumice.passes.graph.offsets import share_kernels
from pumice.passes.graph.operands import write_out_gathered_operands
from pumice.passes.graph.orientation import orient_products
from pumice.passes.graph.partition import partition
from pumice.passes.graph.precision import choose_half_products, store_halves, store_state_as_half
from pumice.passes.graph.prune import prune
from pumice.passes.graph.repeats import share_definitions
from pumice.passes.graph.returns import return_from_branches
from pumice.passes.graph.split_keys import share_out_keys
from pumice.passes.graph.sums import reduce_thin_products
from pumice.passes.graph.winograd import use_winograd
from pumice.plan.target import Target

Pass = Callable[[Graph], Graph]


def method_passes(target: Target, options: Options, has_template: Callable[[Node], bool]) -> Iterator[Pass]:
    if options.fuse:
        yield share_definitions
        yield partial(recognise_attention, target=target, half=options.half, has_template=OncePerForm(has_template))
        yield partial(bound_keys, target=target)
    yield prune
    yield keep_stores_inside
    yield expand_softmax
    if options.fuse:
        yield crop_to_what_is_read
    if options.half:
        yield partial(choose_half_products, half=options.half)
    if options.half and options.trains:
        yield copy_master_weights
    if options.fuse:
        yield partial(fold_norms, target=target)
    yield partial(reduce_thin_products, target=target, has_template=has_template)
    yield commit_state
    yield prune
    yield return_from_branches


def segment_passes(target: Target, options: Options, has_template: Callable[[Node], bool]) -> Iterator[Pass | Stage]:
    yield partial(stage_inputs, target=target)
    if options.fuse:
        yield partial(inline_producers, target=target)
        yield partial(merge_epilogues, target=target)
        yield prune
    if options.half:
        yield partial(store_halves, half=options.half, target=target, trains=options.trains)
    if options.half and options.trains:
        yield partial(store_results_as_half, half=options.half, target=target)
    if options.fuse:
        yield partial(use_winograd, target=target)
    yield checks_first
    yield Stage.IN_PLACE
    yield protect_bases
    yield Stage.FLAT
    yield lay_out
    yield partial(split_long_reductions, target=target)
    yield Stage.CUT
    yield partial(split_large_tensors, target=target)
    if options.fuse:
        yield partial(merge_gated_products, target=target)
        yield partial(merge_rotations, target=target)
        yield partial(merge_sibling_products, target=target)
        yield partial(write_parts_in_place, target=target)
        yield partial(write_out_gathered_operands, target=target)
        yield partial(split_deep_products, target=target)
        yield partial(merge_statistics, target=target)
        yield partial(merge_side_by_side, target=target)
        yield partial(share_out_keys, target=target, has_template=has_template)
        yield partial(unbound_few_keys, target=target)
    yield orient_products
    yield partial(share_kernels, target=target)


def optimise(
    graph: Graph,
    signature: Signature,
    target: Target,
    options: Options,
    has_template: Callable[[Node], bool],
    observe: Callable[[str, Graph], None],
) -> Stages:
    """A method's stages, each segment with one node for each dispatch. `observe` sees the result of every pass."""

    def run(graph: Graph, passes: Iterator[Pass | Stage], after: str) -> Graph:
        _check_pass(after, graph, target)
        for step in passes:
            if isinstance(step, Stage):
                graph = dataclasses.replace(graph, stage=step)
            else:
                graph, name = step(graph), getattr(step, "func", step).__name__
                observe(name, graph)
                _check_pass(name, graph, target)
        return graph

    def staged(graph: Graph) -> Iterator[Graph | HostNode]:
        for stage in partition(run(graph, method_passes(target, options, has_template), "lowering"), signature.inputs):
            if isinstance(stage, Graph):
                yield run(stage, segment_passes(target, options, has_template), "partition")
            else:
                yield from with_segments((stage,), staged)

    return tuple(staged(graph))


def optimise_together(segments: list[Graph], options: Options, target: Target) -> list[Graph]:
    """What depends on all of a program's methods, and then the one check that every compilation gets."""
    segments = store_state_as_half(segments, options.half) if options.half else segments
    try:
        for segment in segments:
            verify(segment, target.limits)
    except InvalidGraph as error:
        raise LoweringError(
            f"The program could give wrong results: {error}. That is a bug in Pumice; please report it."
        ) from None
    return segments


def _check_pass(name: str, graph: Graph, target: Target) -> None:
    """For Pumice's own tests. It raises no LoweringError, since the compiler recovers from some of those."""
    if os.environ.get("PUMICE_CHECK_PASSES") == "1":
        try:
            verify(graph, target.limits)
        except InvalidGraph as error:
            raise InvalidGraph(f"after {name}, {error}") from None
