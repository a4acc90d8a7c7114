import numpy as np
import pytest
from data import blobs

import linjax as lj


def test_the_worked_line():
    """y - 4x + 3 = 0."""
    line = lj.Hyperplane([-4, 1], 3)
    np.testing.assert_allclose(line.normal, np.array([-4, 1]) / 17**0.5, rtol=1e-6)
    assert line.offset == pytest.approx(-3 / 17**0.5)
    np.testing.assert_allclose(line.project([0, 0]), [12 / 17, -3 / 17], rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_distance_is_the_score_over_the_length_and_projections_lie_on_the_plane(scale):
    weight, X = np.array([1.0, -2, 2, 4]), blobs(5, 4, 2)[0]
    plane = lj.Hyperplane(scale * weight, scale * 1.5)
    np.testing.assert_allclose(plane.signed_distance(X), (X @ weight + 1.5) / 5, atol=1e-6)
    np.testing.assert_allclose(plane.project(X) @ plane.normal, plane.offset, atol=1e-6)


def test_the_score_is_one_product_in_homogeneous_coordinates_and_zero_goes_to_class_one():
    X, y = blobs(30, 4, 2)
    model = lj.solve(lj.LeastSquaresClassifier(4, 2), X, y).model
    score = np.c_[np.ones(60), X] @ np.r_[model.bias, model.weight[0]]
    np.testing.assert_allclose(model(X), np.c_[np.zeros(60), score], atol=1e-6)
    np.testing.assert_array_equal(model.predict(X), score >= 0)
    assert lj.LeastSquaresClassifier(4, 2).predict(X[0]) == 1


def test_a_boundary_is_where_two_scores_meet():
    X, y = blobs(30, 4, 3)
    model = lj.solve(lj.LeastSquaresClassifier(4, 3), X, y).model
    plane, scores = model.boundary(2, 0), model(X)
    np.testing.assert_array_equal(plane.signed_distance(X) > 0, scores[:, 2] > scores[:, 0])
    on_plane = model(plane.project(X))
    np.testing.assert_allclose(on_plane[:, 2], on_plane[:, 0], atol=1e-6)
    with pytest.raises(ValueError, match="two different classes"):
        model.boundary(1, 3)
