"""Every classifier's fit, at full size."""

from functools import partial

import statsmodels.api as sm

import linjax as lj

from . import datasets, matches
from .datasets import synthetic
from .harness import Contender, Job

DATA = {
    "500,000 x 50 x 2": partial(synthetic, 500_000, 50, 2),
    "500,000 x 50 x 2, correlated": partial(synthetic, 500_000, 50, 2, correlated=True),
    "100,000 x 100 x 10": partial(synthetic, 100_000, 100, 10),
    "100,000 x 100 x 10, correlated": partial(synthetic, 100_000, 100, 10, correlated=True),
    "Fashion-MNIST": datasets.fashion_mnist,
    "letter": datasets.letter,
    "flights": datasets.flights,
    "10,000 x 1,000 x 2": partial(synthetic, 10_000, 1000, 2),
    "10,000 x 1,000 x 2, correlated": partial(synthetic, 10_000, 1000, 2, correlated=True),
    "2,000 x 5,000 x 2": partial(synthetic, 2000, 5000, 2),
}
TWO, TWO_CORRELATED, TEN, TEN_CORRELATED, FASHION, LETTER, FLIGHTS, *BROAD = DATA


def job(model, match, data, target, **limits):
    return Job(f"{model}, {data}", target, lambda: match(*DATA[data]()).contenders(), **limits)


def with_summary():
    X, y = DATA[TWO]()

    def ours():
        return lj.summary(lj.solve(lj.LogisticRegression(50, 2), X, y).model, X, y).stderr

    def theirs():
        return sm.Logit(y, sm.add_constant(X), check_rank=False).fit(disp=0).bse

    return [Contender("linjax", [ours], sum), Contender("statsmodels", [theirs], sum)]


CORE = [
    job("Softmax", matches.logistic, FASHION, 8, patience=40, goal=0.34992),
    job("Softmax", matches.logistic, LETTER, 5, patience=10),
    job("Softmax", matches.logistic, TEN_CORRELATED, 5),
    job("Softmax", matches.logistic, TEN, 3),
    *(job("Logistic", matches.logistic, data, 2) for data in (TWO, TWO_CORRELATED, FLIGHTS)),
    job("Logistic with l1", partial(matches.logistic, l1=1e-3), TWO_CORRELATED, None),
    *(job("Fisher", matches.fisher, data, 4) for data in (TWO, TEN, FASHION)),
    *(job("Least squares", matches.least_squares, data, 2) for data in (TWO, TEN, FASHION)),
    *(job("Perceptron", matches.perceptron, data, 2) for data in (TWO, TEN)),
    *(job("Logistic", matches.logistic, data, None) for data in BROAD),
    *(job("Least squares", matches.least_squares, data, None) for data in BROAD),
]

OTHERS = [
    job("LDA", matches.lda, TEN, 4),
    job("QDA", matches.qda, TEN, 2),
    job("Gaussian naive Bayes", matches.gaussian_nb, TEN, 2),
    job("Bernoulli naive Bayes", matches.bernoulli_nb, TEN, 2),
    *(
        job(f"GLM {family}", partial(matches.glm, family=family), TWO, 2)
        for family in ("gaussian", "logit", "probit", "poisson")
    ),
    job("One-vs-rest logistic", matches.one_vs_rest, TEN, 2),
    job("One-vs-one logistic", matches.one_vs_one, TEN, 2),
    Job(f"Logistic and summary, {TWO}", 5, with_summary),
]
