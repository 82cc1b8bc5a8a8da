"""Every Python block of the README and the docs runs. A page's blocks run in order, in one namespace."""

import re

import pytest
from scripts import ROOT
from simulators import write_run

import recsimu
import tune

PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RAY_USAGE = re.compile(r"\b(ray|tune|rllib_agents)\b")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())]
SHORT_TRAINING = {"members": 2, "passes": 1.0, "rounds": 4}
MAX_TRIALS = 2


@pytest.fixture
def short_training(monkeypatch):
    """Reduce the training that the pages' calls to `fit` and `search` request."""
    original_fit = recsimu.fit
    original_search = tune.search

    def fit(*arguments, **options):
        return original_fit(*arguments, **SHORT_TRAINING | options)

    def search(log, trials=MAX_TRIALS, *, settings=None, budget=None, **options):
        settings = (settings or recsimu.Settings()).model_copy(update=SHORT_TRAINING)
        return original_search(log, min(trials, MAX_TRIALS), settings=settings, **options)

    monkeypatch.setattr(recsimu, "fit", fit)
    monkeypatch.setattr(tune, "search", search)


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_python_blocks_run(page, log, simulator, tmp_path, monkeypatch, request):
    write_run(tmp_path, log, simulator)
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    namespace = {"__name__": "__main__"}
    for block in PYTHON_BLOCK.finditer(text):
        source = block[1]
        if RAY_USAGE.search(source):
            request.getfixturevalue("ray_running")
        # The padding makes the line numbers in a traceback match the page.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + source, page, "exec"), namespace)
    assert namespace.keys() - {"__name__", "__builtins__"}


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example_is_linked_from_a_page(script):
    assert any(f"examples/{script.name}" in page.read_text() for page in PAGES)
