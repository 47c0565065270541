import weakref

import pytest
import torch

import pumice


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """A weak reference to each program that the backend compiles."""
    made, compile_program = [], pumice.compile

    def recording(*arguments, **options):
        program = compile_program(*arguments, **{"fallback": "error", **options})
        made.append(weakref.ref(program))
        return program

    torch._dynamo.reset()
    monkeypatch.setattr(pumice, "compile", recording)
    return made
