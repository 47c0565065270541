"""The manual's code runs, its links lead somewhere, and it leaves out no option."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

from pumice.cli.main import app, main
from pumice.options import Options

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNABLE = "guide", "commands", "custom-operators", "gradients", "precision", "sizes", "state", "training", "weights"


@pytest.mark.filterwarnings("ignore::pumice.PumiceWarning")
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUNNABLE)])
def test_the_code_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if "pumice" not in torch.compiler.list_backends():  # Pumice is on the path, but not installed.
        from pumice.frontend.dynamo import backend

        torch._dynamo.register_backend(backend, "pumice")
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    namespace = {"__name__": "manual"}
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), namespace)
        for line in re.findall(r"^pumice (.*)", code, re.M):
            with pytest.raises(SystemExit, match="^0$"):
                main(shlex.split(line))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_option_and_variable_is_described():
    commands, api = ((ROOT / "docs" / name).read_text() for name in ("commands.md", "api.md"))
    for name, command in typer.main.get_command(app).commands.items():
        assert f"## {name}" in commands
        assert [p.opts[0] for p in command.params if p.opts[0].startswith("-") and p.opts[0] not in commands] == []
    assert {field.name for field in dataclasses.fields(Options) if f"`{field.name}`" not in api} <= {"fuse", "trains"}
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    assert {name for name in re.findall(r"\bPUMICE_[A-Z_]+", source) if f"`{name}`" not in api} == set()
