"""linjax as users install it: outside the checkout, and without extras."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

USE = """
import importlib
import sys
from pathlib import Path

import linjax as lj

package = Path(lj.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()

X, y = [[0.0], [1.0], [3.0], [4.0]], [0, 0, 1, 1]
lj.save("model.npz", lj.solve(lj.LeastSquaresClassifier(1, 2), X, y).model)
assert lj.load("model.npz").predict(X).tolist() == y

for extra in ("sklearn", "plot"):
    try:
        importlib.import_module(f"linjax.{extra}")
    except ImportError as error:
        print(error)
"""


def run(*command, cwd):
    """Run a command that can't see the checkout. Git's variables would point it back there."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """What a release is built from, as it stands in the working tree."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "linjax", folder / "linjax", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A new environment. Its packages come from whatever index pip is configured with."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    return folder / ("Scripts" if os.name == "nt" else "bin") / "python"


def pip(*arguments, python, cwd):
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, cwd=cwd)


def wheel(source, folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=folder)
    return next(folder.glob("linjax-*-py3-none-any.whl"))


def git_url(source, folder):
    repository = shutil.copytree(source, folder / "repository")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        run(*git, *command, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("release", [wheel, git_url])
def test_a_plain_install_fits_a_model_and_names_the_missing_extras(
    release, source, python, tmp_path
):
    pip("uninstall", "--yes", "linjax", python=python, cwd=tmp_path)
    pip("install", "--no-compile", release(source, tmp_path), python=python, cwd=tmp_path)
    said = run(python, "-c", USE, cwd=tmp_path)
    assert 'pip install "linjax[sklearn]"' in said
    assert 'pip install "linjax[plot]"' in said


def test_importing_linjax_imports_no_extra():
    script = "import sys, linjax; print({'sklearn', 'matplotlib', 'pandas'} & set(sys.modules))"
    assert run(sys.executable, "-c", script, cwd=ROOT).strip() == "set()"
