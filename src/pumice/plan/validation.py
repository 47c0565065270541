"""Checks that a plan makes sense before anything acts on it. Whatever depends on sizes is checked when recording."""

import math
from collections.abc import Collection, Iterable, Mapping

from pumice.errors import FileFormatError
from pumice.plan.model import (
    MOST_LOOPS,
    PADDING,
    SAMPLED_IMAGES,
    STATUS_BYTES,
    STORAGE_IMAGES,
    Blob,
    Block,
    Dispatch,
    HostCall,
    HostValue,
    If,
    Image,
    Kernel,
    Method,
    Plan,
    Segment,
    Space,
    Stage,
    Variable,
    While,
    Window,
    leaves,
    loop_symbols,
)
from pumice.plan.operators import is_allowed
from pumice.plan.sizes import Size, symbols_in
from pumice.plan.steps import padded, shape_in_segment
from pumice.plan.streams import Streamed, gathered
from pumice.plan.tree import Kind, Literal, LiteralKind, Tree

_SPIRV_MAGIC = (0x07230203).to_bytes(4, "little")
_TEXELS = (4, 8, 16)
_MAX_RANK = 64  # NumPy's.


def validate(plan: Plan, blobs: Mapping[str, Blob | Streamed], *, trusted: bool = False) -> None:
    """Raises FileFormatError with a clause that says what is wrong. A `trusted` plan may call any operator."""
    _require(plan.target.limits.offset_alignment > 0, "its target's alignment is not positive")
    for kernel in plan.kernels:
        _check_kernel(kernel, blobs)
    _require(not any(block.grows for block in plan.weights), "a buffer of weights grows")
    for block in plan.weights + plan.state:
        _require(block.size >= 0, "a buffer's size is negative")
        for placement in block.contents:
            end = placement.offset + _blob(blobs, placement.blob).size
            _require(placement.offset >= 0 and end <= block.size, f"the blob {placement.blob} leaves its buffer")
    _require(len({x.name for x in plan.variables}) == len(plan.variables), "two of its variables have one name")
    for variable in plan.variables:
        _check_variable(variable, plan.state)
    for image in plan.images:
        fits = isinstance(image.size, int) and _blob(blobs, image.blob or "").size <= image.size
        _require(fits and image.texel in _TEXELS, f"the image of {image.blob} does not fit it")
    names = [method.name for method in plan.methods]
    _require(0 < len(names) == len(set(names)), "it has no method, or two of one name")
    for method in plan.all_methods:
        try:
            _MethodChecker(plan, method, blobs, trusted).check()
        except FileFormatError as error:
            raise FileFormatError(f"in the method {method.name!r}, {error}") from None


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise FileFormatError(problem)


def _blob(blobs: Mapping[str, Blob | Streamed], name: str) -> Blob | Streamed:
    _require(name in blobs, f"the blob {name!r} is missing")
    return blobs[name]


def _check_variable(variable: Variable, state: tuple[Block, ...]) -> None:
    room = state[variable.block].size if 0 <= variable.block < len(state) else -1
    inside = min((variable.offset, *variable.shape)) >= 0 and variable.offset + variable.size <= room
    is_tensor = variable.offset % PADDING == 0 and len(variable.shape) <= _MAX_RANK
    _require(inside and is_tensor, f"the variable {variable.name!r:.40} has no place in the state")


def _check_kernel(kernel: Kernel, blobs: Mapping[str, Blob | Streamed]) -> None:
    code = gathered(_blob(blobs, kernel.spirv))
    _blob(blobs, kernel.source)
    is_spirv = code.size >= 20 and code.size % 4 == 0 and code[:4].tobytes() == _SPIRV_MAGIC
    _require(is_spirv, f"the kernel {kernel.name!r} is not SPIR-V")
    counts = (kernel.bindings, kernel.constants, kernel.shared_bytes, kernel.invocations - 1)
    _require(min(counts) >= 0, f"the kernel {kernel.name!r} has a negative count")
    images = kernel.sampled_images + kernel.storage_images
    distinct = len({number for number in images if 0 <= number < kernel.bindings}) == len(images)
    few = len(kernel.sampled_images) <= SAMPLED_IMAGES and len(kernel.storage_images) <= STORAGE_IMAGES
    _require(distinct and few, f"the kernel {kernel.name!r} has too many images, or one that it does not bind")


def _check_literal(literal: Literal) -> None:
    try:
        if not literal.needs_torch:
            literal.value()
    except ValueError:
        raise FileFormatError(f"{literal.text!r:.40} is not a {literal.kind.value}") from None


def _check_tree(tree: Tree) -> None:
    named = tree.kind in (Kind.DICT, Kind.RECORD, Kind.NAMED_TUPLE)
    _require(tree.kind is not Kind.CALL and tree.defaults is None, "a call is nested in a tree")
    _require((tree.kind is Kind.LITERAL) == (tree.literal is not None), "a literal is misplaced")
    _require(not tree.children or tree.kind not in (Kind.LEAF, Kind.LITERAL), "a leaf has children")
    _require(len(set(tree.keys)) == len(tree.keys) == len(tree.children) * named, "a tree's keys do not fit it")
    for literal in (*tree.keys, tree.literal):
        if literal:
            _check_literal(literal)
    for child in tree.children:
        _check_tree(child)


def _check_call(tree: Tree, leaves: int) -> None:
    kinds = [tree.kind, *(child.kind for child in tree.children)]
    # A host call's pair need not name its parameters.
    _require(kinds[0] in (Kind.CALL, Kind.TUPLE) and tree.literal is None, "arguments are not a call")
    _require(kinds[1:] in ([Kind.TUPLE, Kind.DICT], [Kind.LIST, Kind.DICT]), "arguments are not (args, kwargs)")
    for child in tree.children:
        _check_tree(child)
    keywords = tree.children[1].keys
    if defaults := tree.defaults:
        _check_tree(defaults)
        named = defaults.kind is Kind.DICT and all(key.kind is LiteralKind.STR for key in defaults.keys)
        _require(named and not defaults.leaves, "a call's defaults are not constants by name")
    _require(all(key.kind is LiteralKind.STR for key in tree.keys + keywords), "a parameter's name is not a string")
    by_position = tree.keys[: len(tree.children[0].children)]
    _require(len(set(tree.keys)) == len(tree.keys) and not set(by_position) & set(keywords), "a parameter is repeated")
    _require(tree.leaves == leaves, f"arguments have {tree.leaves} leaves for {leaves} values")


class _MethodChecker:
    """Walks a method in order, keeping what exists so far."""

    def __init__(self, plan: Plan, method: Method, blobs: Mapping[str, Blob | Streamed], trusted: bool) -> None:
        self._plan, self._method, self._blobs, self._trusted = plan, method, blobs, trusted
        self._made: set[int] = set()
        self._bound: set[str] = set()
        self._ever_bound: set[str] = set()

    def check(self) -> None:
        method = self._method
        names = {symbol.name for symbol in method.symbols}
        _require(len(names) == len(method.symbols), "two sizes have one name")
        for symbol in method.symbols:
            value = self._value(symbol.value)
            is_count = value.number and not value.dtype.is_float
            fits = is_count if symbol.dim is None else 0 <= symbol.dim < len(value.shape)
            _require(fits and symbol.scale != 0, f"the size {symbol.name} cannot be read from {value.name!r}")
        for index, value in enumerate(method.values):
            _require(len(value.shape) <= (0 if value.number else _MAX_RANK), f"{value.name!r} has too many dimensions")
            _require(not (value.number and value.dtype.is_complex), f"{value.name!r} is a complex number")
            _require(value.number or value.size is None, f"the tensor {value.name!r} is given as a size")
            _require(all(e >= 0 for e in value.shape if isinstance(e, int)), f"{value.name!r} has a negative extent")
            if value.strides is not None:
                fits = index in method.inputs and len(value.strides) == len(value.shape)
                _require(fits, f"{value.name!r} has strides that do not fit it")
            if value.room is not None:
                taken = (x.inputs for x in (method, *leaves(method.stages)))
                made = any(isinstance(x, Segment) and index in x.outputs for x in method.stages)
                fits = made and not value.number and all(index not in inputs for inputs in taken)
                _require(fits, f"{value.name!r} has room, but is not just a segment's result")
            if value.blob is not None:
                size = _static_bytes(value)
                stored = _blob(self._blobs, value.blob).size
                fits = size is not None and size <= stored and stored % value.dtype.itemsize == 0
                _require(fits, f"the constant {value.name!r} does not fit its blob")
                self._made.add(index)

        _check_call(method.arguments, len(method.inputs))
        self._make(method.inputs)
        self._check_stages(method.stages)
        _check_tree(method.results)
        _require(method.results.leaves == len(method.outputs), "the results do not fit their tree")
        self._use(method.outputs)
        _require(self._ever_bound == names, "a size is never bound")
        self._sizes((condition.holds for condition in method.conditions), names)
        for write_back in method.write_backs:
            self._use([write_back.value])
            _require(write_back.input in method.inputs, "something that is no input is written back")
            given, final = self._value(write_back.input), self._value(write_back.value)
            alike = (given.dtype, len(given.shape), False, False) == (
                final.dtype,
                len(final.shape),
                given.number,
                final.number,
            )
            _require(alike, f"{given.name!r} is written back as another type")
        for variant in method.variants:
            alike = _interface(variant) == _interface(method) and not variant.variants
            _require(alike, f"the variant {variant.name!r} takes or gives something else, or has variants")

    def _check_stages(self, stages: Iterable[Stage]) -> None:
        for stage in stages:
            if isinstance(stage, If):
                self._sizes([stage.condition])
                (made, bound), (also_made, also_bound) = map(self._check_body, (stage.then, stage.otherwise))
                self._made, self._bound = made & also_made, bound & also_bound
            elif isinstance(stage, While):
                self._sizes([stage.turns, stage.at_once])
                made, more = self._check_body(stage.body)[0] - self._made, self._value(stage.more)
                _require(stage.more in made and more.number and not more.dtype.is_float, "a loop does not say its end")
            else:
                self._use(stage.inputs)
                if isinstance(stage, HostCall):
                    allowed = self._trusted or is_allowed(stage.origin.op)
                    _require(allowed, f"{stage.origin.op!r} is not an operator that a file may call")
                    _check_call(stage.arguments, len(stage.inputs))
                else:
                    self._check_segment(stage)
                self._make(stage.outputs)

    def _check_body(self, stages: Iterable[Stage]) -> tuple[set[int], set[str]]:
        """Gives the values and sizes that exist at its end, and goes back to those before it."""
        before = set(self._made), set(self._bound)
        self._check_stages(stages)
        after = self._made, self._bound
        self._made, self._bound = before
        return after

    def _value(self, index: int) -> HostValue:
        _require(0 <= index < len(self._method.values), f"there is no value {index}")
        return self._method.values[index]

    def _sizes(self, sizes: Iterable[Size], counters: Collection[str] = ()) -> None:
        for size in sizes:
            if not isinstance(size, int) and (unknown := symbols_in(size).difference(self._bound, counters)):
                raise FileFormatError(f"the size {min(unknown)!r} is used before it is known")

    def _make(self, indices: Collection[int]) -> None:
        self._bound |= {symbol.name for symbol in self._method.symbols if symbol.value in indices}
        self._ever_bound |= self._bound
        for index in indices:
            value = self._value(index)
            _require(index not in self._made, f"{value.name!r} is made twice")
            self._sizes(value.shape if value.size is None else [value.size])
            self._sizes(value.strides or ())
            self._made.add(index)

    def _use(self, indices: Iterable[int]) -> None:
        for index in indices:
            value = self._value(index)
            if index not in self._made:
                if value.size is None:
                    raise FileFormatError(f"{value.name!r} is used before it is made")
                self._sizes([value.size])

    def _check_segment(self, segment: Segment) -> None:
        self._sizes(segment.arenas)
        self._sizes(image.size for image in segment.images)
        _require(all(image.texel in _TEXELS for image in segment.images), "an image has texels of an unknown size")
        self._sizes(check.bound for check in segment.checks)
        self._sizes(extent for index in segment.outputs for extent in shape_in_segment(self._value(index)))
        extents: dict[Space, list[int | None]] = {
            Space.WEIGHTS: _block_sizes(self._plan.weights),
            Space.STATE: [None if block.grows else block.size for block in self._plan.state],
            Space.ARENA: [size if isinstance(size, int) else None for size in segment.arenas],
            Space.INPUT: [_static_bytes(self._value(index)) for index in segment.inputs],
            Space.OUTPUT: [_static_bytes(self._value(index)) for index in segment.outputs],
            Space.STATUS: [STATUS_BYTES],
            Space.WEIGHT_IMAGE: _block_sizes(self._plan.images),
            Space.IMAGE: _block_sizes(segment.images),
        }
        for dispatch in segment.dispatches:
            self._check_dispatch(dispatch, extents)

    def _check_dispatch(self, dispatch: Dispatch, extents: Mapping[Space, list[int | None]]) -> None:
        _require(0 <= dispatch.kernel < len(self._plan.kernels), f"there is no kernel {dispatch.kernel}")
        kernel = self._plan.kernels[dispatch.kernel]
        fits = (len(dispatch.windows), len(dispatch.constants)) == (kernel.bindings, kernel.constants)
        _require(fits, f"the kernel {kernel.name!r} is given the wrong number of buffers or constants")
        images = [(number, window.writes) for number, window in enumerate(dispatch.windows) if window.space.is_image]
        wanted = {(number, number in kernel.storage_images) for number in kernel.sampled_images + kernel.storage_images}
        fits = set(images) == wanted and not (dispatch.indirect and dispatch.indirect.space.is_image)
        _require(fits, f"the kernel {kernel.name!r} is given an image for a buffer, or a buffer for an image")
        _require(len(dispatch.loops) <= MOST_LOOPS, f"the kernel {kernel.name!r} is in too many loops")
        self._sizes([dispatch.guard, *(size for loop in dispatch.loops for size in (loop.end, loop.step))])
        counters = [name for number in range(len(dispatch.loops)) for name in loop_symbols(number)]
        self._sizes([*dispatch.constants, *dispatch.groups, dispatch.flops, dispatch.work or 0], counters)
        for window in (*dispatch.windows, dispatch.indirect):
            if window:
                self._sizes([window.offset, window.size], counters)
                if problem := _window_problem(window, extents[window.space]):
                    raise FileFormatError(f"the kernel {kernel.name!r} {problem} {window.space.value} {window.buffer}")


def _interface(method: Method) -> tuple[object, ...]:
    edges = (method.values[index] for index in method.inputs + method.outputs if 0 <= index < len(method.values))
    return method.arguments, method.results, [(value.dtype, value.number) for value in edges]


def _window_problem(window: Window, extents: list[int | None]) -> str | None:
    if not 0 <= window.buffer < len(extents):
        return "binds the missing"
    if window.writes and window.space in (Space.WEIGHTS, Space.WEIGHT_IMAGE, Space.INPUT):
        return "writes to"
    extent = extents[window.buffer]
    offset, size = (part if isinstance(part, int) else 0 for part in (window.offset, window.size))
    if offset < 0 or size < 0 or (extent is not None and offset + size > padded(extent)):
        return f"binds {size} bytes at {offset}, which leaves"
    return None


def _block_sizes(blocks: Iterable[Block | Image]) -> list[int | None]:
    return [block.size if isinstance(block.size, int) else None for block in blocks]


def _static_bytes(value: HostValue) -> int | None:
    shape = shape_in_segment(value)
    extents = [extent for extent in shape if isinstance(extent, int)]
    return math.prod(extents) * value.dtype.itemsize if len(extents) == len(shape) else None
