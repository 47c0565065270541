"""The entry point. An error is one message and a non-zero exit status."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from pumice.cli import chat, inspecting, machine, running
from pumice.cli.text import notice
from pumice.errors import PumiceError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(machine.demo)
app.command()(chat.chat)
app.command()(machine.devices)
app.command("compile")(running.compile_model)
app.command()(running.run)
app.command()(inspecting.inspect)
app.command()(running.verify)
app.command()(running.bench)
app.command()(running.profile)
app.command()(machine.selftest)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pumice {metadata.version('pumice')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile PyTorch models for any Vulkan GPU, and run them."""


def _show_warning(message: Warning | str, category: type[Warning], *where: object) -> None:
    # PyTorch's deprecations are about its own insides, and nothing that the user can act on.
    if not issubclass(category, FutureWarning | DeprecationWarning):
        notice(f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A name or a unit may not fit the terminal's encoding.
    debugging = bool(os.environ.get("PUMICE_DEBUG"))
    logging.getLogger("torch.export").disabled = not debugging  # It logs a traceback for a file that it cannot read.
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            app(arguments, prog_name="pumice")
        except (PumiceError, OSError, MemoryError) as error:
            if debugging:
                raise
            notice(f"error: {str(error) or 'Out of memory.'}")
            sys.exit(1)
