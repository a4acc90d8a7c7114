"""Results print their numbers in a few lines, and users' names stay text."""

import jax
import numpy as np
from data import blobs

import linjax as lj
from linjax._display import Table

X, y = blobs(20, 4, 3)
MODEL = lj.LeastSquaresClassifier(4, 3)


def test_a_solution_shows_its_status_and_loss():
    solution = lj.solve(MODEL, X, y)
    for shown in (repr(solution), solution._repr_html_()):
        assert "converged" in shown
        assert f"{solution.loss:.6g}" in shown
    assert len(repr(solution).splitlines()) == 3


def test_a_batch_shows_its_ends_and_its_first_fault():
    penalties = np.where(np.arange(150) == 70, -1, np.linspace(0, 1, 150))
    lines = repr(jax.vmap(lambda l2: lj.solve(MODEL, X, y, l2=l2))(penalties)).splitlines()
    assert lines[0] == "150 solutions of LeastSquaresClassifier: 149 converged, 1 bad_keyword"
    assert len(lines) == 13
    assert lines[7].split() == ["70", "bad_keyword", "0", "nan"]


def test_a_cross_validation_shows_its_best_point():
    result = lj.cross_validate(MODEL, X, y, grid={"l2": np.logspace(-3, 2, 30)})
    assert len(repr(result).splitlines()) <= 14
    assert f"{result.best['l2']:.3g}"[:-1] in repr(result)
    assert "<table" in result._repr_html_()


def test_a_result_without_values_still_prints():
    shapes = jax.eval_shape(lambda x: lj.solve(MODEL, x, y), X)
    assert "loss=" in repr(shapes)
    assert shapes._repr_html_() is None
    assert "None" in repr(jax.tree.map(lambda _: None, shapes))


def test_names_stay_text():
    table = Table("<b>", [["<i>", "a"], ["$5\nto <script>", "1"]])
    assert len(table.text().splitlines()) == 3
    assert not any(tag in table.html() for tag in ("<b>", "<i>", "<script>"))
