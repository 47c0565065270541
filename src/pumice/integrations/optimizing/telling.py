"""Noticing the heavy work that stays on the CPU, and giving one warning for a call, however many parts it has."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from pumice.errors import PumiceWarning
from pumice.frontend import private

_PRODUCTS = re.compile(
    r"aten::(_*(scaled_|int_|grouped_)?(add|badd|addb|b)?m[mv]|matmul|linear|bilinear|einsum|tensordot|lstm|gru|rnn_\w+"
    r"|\w*conv(olution|_transpose)?(\dd)?|\w*attention\w*|mkldnn_rnn_layer|_transformer_encoder_layer_fwd)"
)
_LIBRARIES = ("pumice", "torch", "transformers", "diffusers", "sentence_transformers", "peft", "contextlib")

_news: ContextVar[list[str] | None] = ContextVar("news", default=None)
_on_product: ContextVar[Callable[[], None] | None] = ContextVar("on_product", default=None)


def tell(message: str) -> None:
    if (news := _news.get()) is None:
        _warn(message)
    else:
        news.append(message)


@contextlib.contextmanager
def as_one() -> Iterator[None]:
    """What is told within it becomes one warning, about the innermost part. A call that fails gives none."""
    if _news.get() is not None:
        yield
        return
    news: list[str] = []
    token = _news.set(news)
    try:
        yield
    finally:
        _news.reset(token)
    if news:
        _warn(news[0])


def _warn(message: str) -> None:
    """The warning belongs to the user's line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{message} pumice.report() says where each part runs.", PumiceWarning, stacklevel=level)


class _Lookout(private.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else Dynamo would compile nothing while this is on, nor those functions ever after."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (on_product := _on_product.get()) and _PRODUCTS.fullmatch(op.name().partition(".")[0]):
            on_product()
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching_for_products(on_product: Callable[[], None] | None) -> Iterator[None]:
    """Given None, it only keeps those within from being blamed on a part further out."""
    token = _on_product.set(on_product)
    try:
        with _Lookout() if on_product else contextlib.nullcontext():
            yield
    finally:
        _on_product.reset(token)
