"""The jobs that are published one by one, at full size."""

import dataclasses
import re
from functools import lru_cache, partial

import linjax as lj

from . import datasets, functions, models, traced
from .harness import Contender, Failure, Job, Race, duration, log, print_header, print_row, ratio


def through_estimator(make):
    return lambda X, y: dataclasses.replace(job := make(X, y), ours=job.estimator)


def against(make, name, *tolerances):
    """A job of minutes, against only the peer that wins it, from the tolerance that it needs."""

    def narrowed(X, y):
        job = make(X, y)
        peer = next(peer for peer in job.peers if peer.name == f"scikit-learn {name}")
        peer = dataclasses.replace(peer, tolerances=tolerances, dtypes=["float32"])
        return dataclasses.replace(job, peers=[peer])

    return narrowed


def people():
    X, y = datasets.wordnet()
    return X, (y == 18).astype(int)


def streamed(X, y):
    """A logistic fit from batches of 50,000 rows, beside the same rows as one array."""

    def fit(*data):
        return lj.solve(lj.LogisticRegression(X.shape[1], 2), *data, l2=1 / len(y)).model

    parts = [slice(start, start + 50_000) for start in range(0, len(y), 50_000)]
    ours = Contender("linjax", lambda X, y: fit([(X[part], y[part]) for part in parts]))
    return Job(X, y, ours, [Contender("linjax, from one array", fit, dtypes=["float32"])])


@lru_cache(maxsize=1)
def load(data):
    """The data of a name, or of a shape such as "1,000 x 20 x 2, correlated"."""
    real = {
        "iris": datasets.iris,
        "Fashion-MNIST": datasets.fashion_mnist,
        "WordNet, 45 classes": datasets.wordnet,
        "WordNet, 2 classes": people,
    }
    if data in real:
        return real[data]()
    shape = [int(length.replace(",", "")) for length in re.findall(r"\d[\d,]*", data)]
    if data.endswith("clusters"):
        return datasets.clusters(*shape, spread=0.1)
    return datasets.synthetic(*shape, correlated=data.endswith("correlated"))


def table(jobs, only, **timed):
    """Print a row for each `(name, data, make)`, where `make(X, y)` gives the job."""
    warm = ("linjax, warm", "Peer, warm", "Ratio") if timed.get("warm") else ("Memory added",)
    print_header("Job", "linjax", "Fastest peer", "Ratio", *warm)
    for name, data, make in jobs:
        if not re.search(only, title := f"{name}, {data}", re.IGNORECASE):
            continue
        log(f"\n{title}")
        try:
            race = Race(make(*load(data)), **timed)
            ours = race.linjax(race.job.ours)
            theirs, peer = race.peers(ours)[0]
        except (Failure, FileNotFoundError) as error:
            print_row(title, f"not timed: {error}", "", "", *[""] * len(warm))
            continue
        a, b = ours.first + ours.prediction, theirs.first + theirs.prediction
        rest = [f"{ours.added_mb:.0f} MB"]
        if race.warm:
            rest = [duration(ours.warm), duration(theirs.warm), ratio(theirs.warm / ours.warm)]
        print_row(title, duration(a), f"{duration(b)} ({peer})", ratio(b / a), *rest)


def glms(data, *families):
    return [(f"GLM {family}", data, partial(models.glm, family=family)) for family in families]


def searches(data):
    names = {
        "logistic": "LogisticRegression",
        "least squares": "LeastSquaresClassifier",
        "Fisher": "FisherDiscriminant",
    }
    return [
        (f"5 folds x 20 penalties, {short}", data, partial(functions.search, name=name))
        for short, name in names.items()
    ]


TALL, TEN, TWO = "500,000 x 50 x 2", "100,000 x 100 x 10", "100,000 x 100 x 2"
MEDIUM, PEOPLE, GLOSSES = "20,000 x 50 x 5", "WordNet, 2 classes", "WordNet, 45 classes"

ESTIMATORS = [
    ("Logistic", "iris", through_estimator(models.logistic)),
    ("LDA", "iris", through_estimator(models.lda)),
    ("Logistic", "400,000 x 37 x 2", through_estimator(models.logistic)),
    ("LDA", "230,000 x 90 x 6", through_estimator(models.lda)),
    ("`RFE`", "20,000 x 50 x 2", functions.elimination),
]
DENSE = [
    ("Logistic", TALL, models.logistic),
    ("Least squares", TALL, models.least_squares),
    *glms(TALL, "gaussian", "probit", "poisson"),
    ("Softmax", f"{TEN}, correlated", models.logistic),
    ("Softmax", TEN, models.logistic),
    ("Least squares", TEN, models.least_squares),
    ("Fisher", TEN, models.fisher),
    ("LDA", TEN, models.lda),
    ("QDA", TEN, models.qda),
    ("Gaussian naive Bayes", TEN, models.gaussian_bayes),
    ("Perceptron", TEN, models.perceptron),
    ("One-vs-one", TEN, partial(models.scheme, name="OneVsOne")),
    ("Multilabel", TEN, partial(models.scheme, name="Multilabel")),
    ("Squared hinge", TWO, models.squared_hinge),
    *glms(TWO, "cloglog", "gamma", "tweedie", "negative binomial"),
    ("Ordinal", "100,000 x 100 x 4", models.ordinal),
]
LARGE = [
    ("Softmax", "Fashion-MNIST", against(models.logistic, "newton-cg", 4e-6, 1e-6)),
    ("Fisher", "Fashion-MNIST", models.fisher),
    ("Least squares", "Fashion-MNIST", models.least_squares),
    ("Logistic from batches", "2,500,000 x 100 x 2", streamed),
]
PROBE = [
    ("Softmax", "50,000 x 768 x 1,000, clusters", against(models.logistic, "lbfgs", 7e-7, 3e-7))
]
TEXT = [
    ("Logistic, `C = 10`", PEOPLE, partial(models.logistic, C=10)),
    ("Lasso, `C = 1`", PEOPLE, partial(functions.lasso, C=1)),
    ("Least squares", PEOPLE, models.least_squares),
    ("Squared hinge", PEOPLE, models.squared_hinge),
    ("Softmax, `C = 1`", GLOSSES, against(models.logistic, "newton-cg", 5e-6, 1e-6)),
    ("Multinomial naive Bayes", GLOSSES, models.multinomial_bayes),
    ("Bernoulli naive Bayes", GLOSSES, models.bernoulli_bayes),
]
SEARCHES = [
    *(
        ("Lasso path of 100", data, partial(functions.lasso_path, peers=peers))
        for data in ("50,000 x 200 x 2", "1,000 x 10,000 x 2")
        for peers in (["skglm", "glum"], ["adelie"])
    ),
    *searches("50,000 x 50 x 5"),
    ("Logistic `leave_one_out`", "5,000 x 50 x 2", functions.logistic_leave_one_out),
    ("Four nested `summary`s", "500 x 8 x 2", partial(functions.summaries, models_compared=4)),
    ("Logistic and `summary`", TALL, functions.summaries),
]
COMPILED = [
    ("Softmax", MEDIUM, traced.softmax),
    ("Softmax", MEDIUM, partial(traced.softmax, solver=traced.by_jaxopt)),
    ("Least squares", MEDIUM, lambda X, y: traced.under_jit(models.least_squares(X, y))),
    ("Fisher", MEDIUM, lambda X, y: traced.under_jit(models.fisher(X, y))),
    ("LDA", MEDIUM, lambda X, y: traced.under_jit(models.lda(X, y))),
    ("Gradient through softmax", "22,000 x 50 x 5", traced.gradient),
    ("1,000 logistic fits", "200 x 10 x 2", traced.many_fits),
    ("Gradient through 64 ridge heads", "25 x 1,600 x 5", traced.episodes),
    ("Your own cross-entropy", TEN, partial(traced.own_loss, beside_built_in=True)),
]
PARTS = {
    "estimators": partial(table, ESTIMATORS, predicts=True, runs=5),
    "dense": partial(table, DENSE),
    "large": partial(table, LARGE),
    "probe": partial(table, PROBE),
    "text": partial(table, TEXT),
    "searches": partial(table, SEARCHES),
    "jit": partial(table, COMPILED, warm=True, runs=1),
}
