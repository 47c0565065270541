"""Traces a whole step into one functional graph. Autograd itself runs, so hooks and custom derivatives are in it."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError, PumiceError
from pumice.frontend import private
from pumice.frontend.aten.custom import following_rules
from pumice.frontend.aten.derivatives import differentiable
from pumice.frontend.aten.operators import aten
from pumice.frontend.aten.predictions import corrected_predictions
from pumice.frontend.aten.shapes import Guard, Shapes
from pumice.frontend.aten.trees import tree_of
from pumice.frontend.capture import Captured
from pumice.frontend.constants.folding import DRAW, share_repeats
from pumice.lowering.core.sizes import bounds_of
from pumice.training.batches import Form
from pumice.training.learner import Learner
from pumice.training.notes import Notes, line_of
from pumice.training.stand_ins import StandIns, functional, plain
from pumice.training.updating import SCALE, Regime, stepped


class Step:
    """The method gives the pair of what the loss function returns and the gradients' norm."""

    def __init__(
        self, learner: Learner, regime: Regime, initial: Mapping[str, Tensor], form: Form, table: Mapping[Any, Any]
    ) -> None:
        self._learner, self._regime, self._initial, self.form = learner, regime, initial, form
        self._changed: list[str] = []
        self._written: list[int] = []  # The tensors of the batch that the loss function changes.
        self._results = pytree.tree_structure(None)
        self._constants: dict[int, Any] = {}  # The results that are no tensors, by number.
        self.reached: frozenset[str] = frozenset()  # The parameters that get a gradient.
        self.checkpoints = False
        try:
            with following_rules(table) as others:
                self.captured = self._captured(others)
        except PumiceError:
            raise
        except GuardOnDataDependentSymNode as error:
            raise LoweringError(
                f"the step cannot be traced, since Python needs a tensor's value at {line_of(error)}. Keep the value "
                "in a tensor, and choose with torch.where."
            ) from error
        except Exception as error:
            raise LoweringError(f"PyTorch could not trace the step. {type(error).__name__}: {error}") from error

    def _captured(self, table: Mapping[Any, Callable[..., Any]]) -> Captured:
        mode = private.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        batch = self.form.fakes(mode)
        with (
            self._learner.as_compiled(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            mode,
            corrected_predictions(),
            private.exporting(),
            differentiable(),
        ):
            held = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in self._initial.values()]
            module = proxy_tensor.make_fx(lambda *x: self._traced(x[: len(batch)], x[len(batch) :]), table)(
                *batch, *held
            )
        graph = module.graph
        if mode.shape_env.deferred_runtime_asserts:
            insert_deferred_runtime_asserts(module, mode.shape_env, "step", export=True)
        placeholders = graph.find_nodes(op="placeholder")
        inputs, nodes = placeholders[: len(batch)], dict(zip(self._initial, placeholders[len(batch) :], strict=True))
        for node, name in zip(inputs, self.form.names, strict=True):
            private.rename(node, name)
        returned = pytree.tree_leaves(graph.output_node().args)
        cuts = len(returned) - len(self._changed) - len(self._written), len(returned) - len(self._changed)
        graph.output_node().args = ((returned[: cuts[0]], returned[cuts[0] : cuts[1]], returned[cuts[1] :]),)
        _tidy(graph)

        changed = set(self._changed)
        stored = {node: (name, self._initial[name]) for name, node in nodes.items() if node.users or name in changed}
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(constant := operator.attrgetter(node.target)(module), Tensor):
                stored[node] = node.name, constant.detach()
        ranges = {symbol: bounds_of(x) for symbol, x in mode.shape_env.var_to_range.items()}
        shapes = Shapes.traced(tuple(batch), [x.expr for x in mode.shape_env.guards], ranges)
        return Captured(
            name="forward",
            module=module,
            arguments=self.form.arguments,
            inputs=tuple(inputs),
            stored=stored,
            results=tree_of(self._results, self._constants),
            mutated_inputs=tuple(inputs[number] for number in self._written),
            mutated_buffers=tuple(nodes[name] for name in self._changed),
            ranges=shapes.ranges,
            guards=tuple(map(Guard, shapes.guards)),
            example=shapes.example,
        )

    def _traced(self, batch: Sequence[Tensor], held: Sequence[Tensor]) -> list[Tensor]:
        learner, before = self._learner, dict(zip(self._initial, held, strict=True))
        graph = proxy_tensor.get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        notes = Notes(graph, learner.modules, {id(learner.tensors[name]): name for name in learner.trained})
        with private.FunctionalTensorMode(), torch.enable_grad():
            inputs, stand_ins = list(map(functional, batch)), StandIns(learner, before)
            with stand_ins.installed(), notes:
                args, kwargs = self.form.call(inputs)
                result = learner.function(*args, **kwargs)
                loss, notes.has_loss = _loss_in(result), True
                (loss * functional(before[SCALE]) if self._regime.scales_loss else loss).backward()
        self.checkpoints = notes.checkpoints
        with private.FunctionalTensorMode(), torch.no_grad():
            gradients, changed = stand_ins.gradients(), stand_ins.changes()
            written = {number: final for number, x in enumerate(inputs) if (final := plain(x)) is not batch[number]}
            result, loss = pytree.tree_map_only(Tensor, plain, (result, loss))
        if not gradients:
            raise LoweringError("the loss depends on none of the optimizer's parameters.")
        with torch.no_grad():
            after, norm = stepped(learner, self._regime, before, changed, gradients, loss)
        leaves, self._results = pytree.tree_flatten((result, norm))
        self._constants = {number: x for number, x in enumerate(leaves) if not isinstance(x, Tensor)}
        self._changed, self._written, self.reached = list(after), list(written), frozenset(gradients)
        return [*(x for x in leaves if isinstance(x, Tensor)), *written.values(), *after.values()]


def _loss_in(result: Any) -> Tensor:
    loss = next(iter(pytree.tree_leaves(result)), None)
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        found = f"a {loss.dtype} tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise LoweringError(
            f"loss_function gives {found}. It must give a tensor of one float, or a tuple that starts so."
        )
    if not loss.requires_grad:
        raise LoweringError("the loss depends on none of the optimizer's parameters. Is it detached, or under no_grad?")
    return loss.reshape(())


def _tidy(graph: fx.Graph) -> None:
    for target in (aten.alias.default, aten.detach.default):
        for node in graph.find_nodes(op="call_function", target=target):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    share_repeats(graph)
    graph.eliminate_dead_code()
    if max(Counter(node.meta[DRAW] for node in graph.nodes if DRAW in node.meta).values(), default=0) > 1:
        raise LoweringError(
            "the model puts PyTorch's generator back, to draw the same numbers for another purpose. A program cannot "
            "follow that: draw them once, and use them twice."
        )
