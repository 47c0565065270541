"""With PUMICE_DEBUG=DIR, every stage of a compilation is written to that folder."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path


class Dump:
    def __init__(self) -> None:
        folder = os.environ.get("PUMICE_DEBUG")
        self._folder = Path(folder) if folder else None
        self._numbers = itertools.count()

    def __call__(self, name: str, text: Callable[[], str]) -> None:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            safe = "".join(c if c.isalnum() or c in "._-" else "_" for c in name)
            (self._folder / f"{next(self._numbers):03}-{safe}").write_text(text(), encoding="utf-8")
