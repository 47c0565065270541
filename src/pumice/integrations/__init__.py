"""The only code that knows other libraries' models."""

import contextlib
from collections.abc import Iterator

from pumice.errors import LoweringError


@contextlib.contextmanager
def requiring(task: str) -> Iterator[None]:
    """Around the import of what needs the `models` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "pumice").partition(".")[0]) == "pumice":
            raise
        raise LoweringError(
            f'{task} needs {package}. Run `pip install "pumice[models]"`, which brings transformers and gguf.'
        ) from None
