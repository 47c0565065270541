"""The only code that knows other libraries' models."""

import contextlib
import threading
from collections.abc import Iterator

from pumice import collecting
from pumice.errors import LoweringError, PumiceError
from pumice.options import Options


@contextlib.contextmanager
def starting(options: Options) -> Iterator[None]:
    """Most of a warm start is imports. The driver starts meanwhile, and the collector leaves them alone."""
    from pumice.vulkan import list_devices, open_device

    def start_driver() -> None:
        with contextlib.suppress(PumiceError):  # It is raised again where the device is wanted.
            if any(adapter.kind != "software" for adapter in list_devices()):  # Otherwise there is a warning to give.
                open_device(options.device)

    driver = threading.Thread(target=start_driver if options.targets == ("local",) else None, name="pumice-start")
    driver.start()
    try:
        with collecting.seldom():
            yield
    finally:
        driver.join()


@contextlib.contextmanager
def requiring(task: str) -> Iterator[None]:
    """Around the import of what needs the `models` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "pumice").partition(".")[0]) == "pumice":
            raise
        raise LoweringError(
            f"{task} needs {package}. Run `pip install transformers gguf`: they are the extra pumice[models]."
        ) from None
