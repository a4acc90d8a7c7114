"""The data that is timed: synthetic sets of any shape, and real ones."""

import functools
import gzip
import os
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
WORDNET = Path(os.environ.get("WORDNET", "/usr/share/wordnet"))


def synthetic(rows, features, classes, *, correlated=False, rare=False, seed=0, dtype=np.float32):
    """Normal features, with labels drawn from a softmax of scores of standard deviation 1.5.

    `correlated` mixes the columns to condition number 100, after the labels are drawn. `rare`
    leaves about one row in a thousand to the last class.
    """
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, features), dtype=dtype)
    weight = rng.standard_normal((features, classes), dtype=dtype) * (1.5 / features**0.5)
    bias = np.where((np.arange(classes) == classes - 1) & rare, -8.0, 0)
    y = np.concatenate(
        [
            (part @ weight + bias + rng.gumbel(size=(len(part), classes))).argmax(1)
            for part in np.array_split(X, rows // 10_000 + 1)
        ]
    )
    if correlated:
        left, right = np.linalg.qr(rng.standard_normal((2, features, features)))[0]
        X = X @ (left * np.logspace(1, -1, features) @ right).astype(dtype)
    return X, y


def clusters(rows, features, classes, *, spread, seed=0):
    """Unit normal noise around class means of the given spread, like a model's embeddings."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(rows) % classes)
    X = rng.standard_normal((rows, features), dtype=np.float32)
    X += spread * rng.standard_normal((classes, features), dtype=np.float32)[y]
    return X, y


def documents(rows, words, classes, *, length, seed=0):
    """Sparse rows of unit norm, whose words follow Zipf's law, with labels as in `synthetic`."""
    rng = np.random.default_rng(seed)
    chosen = (words ** rng.random(rows * length)).astype(np.int32) - 1
    places = np.arange(rows, dtype=np.int32).repeat(length), chosen
    X = normalize(sparse.csr_array((np.ones(len(chosen), np.float32), places), (rows, words)))
    scores = X @ rng.normal(0, 2, (words, classes))
    return X, (scores - scores.mean(0) + rng.gumbel(size=scores.shape)).argmax(1)


def iris():
    """Anderson and Fisher's irises, from scikit-learn."""
    X, y = load_iris(return_X_y=True)
    return X.astype(np.float32), y


def fashion_mnist():
    """Xiao, Rasul and Vollgraf's training set, from Debian's dataset-fashion-mnist."""

    def read(name, offset):
        return np.frombuffer(
            gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=offset
        )

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return images / np.float32(255), read("train-labels-idx1-ubyte.gz", 8).astype(int)


@functools.cache
def wordnet():
    """Princeton's WordNet, from Debian's wordnet-base: tf-idf of each gloss's words and pairs.

    The label is the number of the gloss's lexicographer file, of which 18 is people.
    """
    entries = [
        line
        for part in ("noun", "verb", "adj", "adv")
        for line in (WORDNET / f"data.{part}").read_text().splitlines()
        if not line.startswith(" ")  # The licence is indented.
    ]
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, dtype=np.float32)
    X = vectorizer.fit_transform(entry.partition("|")[2] for entry in entries)
    return X.sorted_indices(), np.array([int(entry.split()[1]) for entry in entries])
