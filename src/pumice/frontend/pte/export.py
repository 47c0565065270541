"""Traces a routine into an ordinary exported program."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram, ShapesCollection

from pumice.errors import LoweringError, PumiceError
from pumice.frontend import private
from pumice.frontend.pte import sizes, trees
from pumice.frontend.pte.flat import damaged
from pumice.frontend.pte.model import Method
from pumice.frontend.pte.operators.integers import as_tensor
from pumice.frontend.pte.recompose import recompose_safe_softmax
from pumice.frontend.pte.routine import Routine, Variable, look_up, run
from pumice.frontend.pte.storage import Storage, zeros


class Rebuilt(nn.Module):
    """A method of a .pte file as a module."""

    def __init__(self, method: Method, routine: Routine, storage: Storage) -> None:
        super().__init__()
        for name in dict.fromkeys(routine.stored.values()):
            # A file does not keep the model's names, so no state dict can replace these.
            self.register_buffer(name, storage.tensors[name], persistent=False)
        self._routine = routine
        self.wants_general_sizes = True
        self.limits = {
            (number, axis): limit
            for number, x in enumerate(routine.inputs)
            if isinstance(x, Variable) and x.type and x.type.bounded
            for axis, limit in enumerate(x.type.sizes)
        }
        self._input_tree = _input_tree(method)
        self._output_tree, self._output_count = trees.read_tree(method.output_tree, len(method.outputs))
        mutated_inputs = sum(variable not in routine.stored for variable in routine.updates)
        if len(method.outputs) - self._output_count > mutated_inputs + len(storage.state_types):
            raise damaged(f"it has {len(method.outputs)} outputs, but their structure has {self._output_count}")

    def example(self, shorter: Mapping[sizes.Axis, int]) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """Arguments at their upper limits but for the ``shorter`` axes, and the sizes of them that may vary."""
        leaves: list[Any] = []
        shapes = ShapesCollection()
        for number, variable in enumerate(self._routine.inputs):
            if not isinstance(variable, Variable) or variable.type is None:
                leaves.append(variable)
                continue
            shape = tuple(shorter.get((number, axis), limit) for axis, limit in enumerate(variable.type.sizes))
            leaves.append(zeros(replace(variable.type, sizes=shape)))
            if variable.type.bounded:
                shapes[leaves[-1]] = sizes.free_sizes(variable.type)
        args, kwargs = trees.fill(self._input_tree, leaves)
        return args, kwargs, shapes

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        routine = self._routine
        leaves = trees.gather(self._input_tree, (args, kwargs))
        values = {v: leaf for v, leaf in zip(routine.inputs, leaves, strict=True) if isinstance(v, Variable)}
        values.update({variable: getattr(self, name) for variable, name in routine.stored.items()})
        for step in routine.steps:
            run(step, values)
            if self.limits and self.wants_general_sizes:
                sizes.check_general([values[result] for result in step.results], leaves)
        sizes.assert_relations(leaves)

        targets = [values[variable] for variable in routine.updates]

        def detached(value: Any) -> Any:
            """Copy what would change when the targets are written."""
            aliases = isinstance(value, Tensor) and any(value is t or private.base(value) is t for t in targets)
            return value.clone() if aliases else value

        # ExecuTorch lists the new values of mutated inputs before the model's own outputs.
        outputs = routine.outputs[len(routine.outputs) - self._output_count :]
        results = [detached(as_tensor(look_up(output, values))) for output in outputs]
        finals = [detached(values[final]) for final in routine.updates.values()]
        for target, final in zip(targets, finals, strict=True):
            target.copy_(final)
        return trees.fill(self._output_tree, results)


def export(module: Rebuilt) -> ExportedProgram:
    try:
        return _trace(module, {})
    except sizes.DegenerateError as degenerate:
        for shorter in sizes.shorter_examples(module.limits, degenerate.axes):
            with suppress(PumiceError, sizes.DegenerateError):
                return _trace(module, shorter)
    # The sizes at fault are then fixed at their limits, and a call with others is refused.
    module.wants_general_sizes = False
    return _trace(module, {})


def _trace(module: Rebuilt, shorter: Mapping[sizes.Axis, int]) -> ExportedProgram:
    args, kwargs, shapes = module.example(shorter)
    # PyTorch logs a traceback for an operator that refuses its arguments, and our own error says the same in a line.
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        program = torch.export.export(module.eval(), args, kwargs, dynamic_shapes=shapes or None, strict=False)
    except (PumiceError, sizes.DegenerateError):
        raise
    except Exception as error:
        raise LoweringError(
            f"PyTorch cannot export what Pumice rebuilt from it ({type(error).__name__}: {str(error)[:300]}). "
            "Compile the model itself with pumice.compile(model, example_inputs)."
        ) from error
    finally:
        logger.disabled = was_disabled
    sizes.restore_bounds(program, module.limits)
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            recompose_safe_softmax(part)
            for node in part.graph.nodes:  # Its lines would be this module's, and the user's are not in the file.
                node.meta.pop("stack_trace", None)
    return program


def _input_tree(method: Method) -> tuple[tuple[Any, ...], dict[str, Any]]:
    tree, count = trees.read_tree(method.input_tree, len(method.inputs))
    if count != len(method.inputs):
        raise damaged(f"it has {len(method.inputs)} inputs, but their structure has {count}")
    if isinstance(tree, tuple) and [type(part) for part in tree] == [tuple, dict]:
        return tree
    return tuple(map(trees.Leaf, range(count))), {}
