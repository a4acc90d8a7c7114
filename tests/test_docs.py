"""Every example runs: the scripts, the pages' code blocks, and the docstrings'."""

import os
import re
import runpy
import sys
import textwrap
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from sklearn.datasets import load_iris

import linjax as lj
import linjax.plot
import linjax.sklearn

ROOT = Path(__file__).parents[1]
FENCE = "```python"
BLOCK = re.compile(rf"^( *){FENCE}\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def files(*patterns, holding=""):
    paths = (path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern))
    return sorted(path.as_posix() for path in paths if holding in read(path))


def blocks(path):
    """A file's Python blocks, compiled so that a traceback gives their lines in the file."""
    text = read(path)
    found = [
        compile("\n" * text.count("\n", 0, m.start(2)) + textwrap.dedent(m[2]), ROOT / path, "exec")
        for m in BLOCK.finditer(text)
    ]
    assert len(found) == text.count(FENCE) > 0
    return found


@pytest.fixture(autouse=True)
def in_an_empty_folder_with_no_display(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("script", files("examples/*.py"))
def test_an_example_runs_and_prints_its_result(script, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", [script])
    try:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    except SystemExit as absent:
        if "wordnet-base" not in str(absent) or os.environ.get("LINJAX_REQUIRE_DATA"):
            raise
        pytest.skip(str(absent))
    printed = capfd.readouterr().out
    assert re.search(r"\d", printed)
    assert not re.search(r"\bnan\b", printed)


@pytest.mark.parametrize("page", files("README.md", "docs/*.md", holding=FENCE))
def test_the_blocks_of_a_page_run_in_order(page):
    namespace, left_out = {"__name__": "__main__"}, None
    for block in blocks(page):
        try:
            exec(block, namespace)
        except ImportError as error:
            # Flax imports JAX's private names, so it can lag behind the newest JAX.
            if "flax" not in block.co_names or not error.name.startswith("jax."):
                raise
            left_out = error
    if left_out:
        pytest.skip(f"The other blocks ran, but Flax doesn't import on this JAX: {left_out}")


@pytest.mark.parametrize("module", files("linjax/**/*.py", holding=FENCE))
def test_each_docstring_example_runs_alone(module):
    for block in blocks(module):
        X, y = load_iris(return_X_y=True)
        exec(
            block,
            {
                "lj": lj,
                "jax": jax,
                "jnp": jnp,
                "np": np,
                "optax": optax,
                "eqx": eqx,
                "X": X,
                "y": y,
            },
        )


def test_the_api_page_has_every_public_name():
    public = {
        f"{package.__name__}.{name}"
        for package in (lj, linjax.plot, linjax.sklearn)
        for name in package.__all__
    }
    assert set(re.findall(r"^::: (\S+)", read("docs/api.md"), re.MULTILINE)) == public
