"""Tell the topic of a dictionary definition from its words, and list the words that give it away.

The definitions are those of Princeton's WordNet 3.0. Install Debian's `wordnet-base`, or set
`WORDNET` to the `dict` folder of a copy.
"""

import os
import sys
from pathlib import Path

import jax
import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split

import linjax as lj

NOUNS = Path(os.environ.get("WORDNET", "/usr/share/wordnet")) / "data.noun"
TOPICS = {"08": "body", "12": "feeling", "13": "food", "15": "place", "28": "time"}

if not NOUNS.exists():
    sys.exit(f"{NOUNS} is missing. Install wordnet-base, or set WORDNET to WordNet's dict folder.")

# A line is "offset topic ... | definition".
lines = [line for line in NOUNS.read_text().splitlines() if line[9:11] in TOPICS and line[0] != " "]
texts = [line.partition("|")[2] for line in lines]
labels = np.array([list(TOPICS).index(line[9:11]) for line in lines])
texts, test_texts, y, test_y = train_test_split(texts, labels, random_state=0, stratify=labels)

vectorizer = TfidfVectorizer(stop_words="english", min_df=2)
X, test_X = vectorizer.fit_transform(texts), vectorizer.transform(test_texts)
words, sizes = vectorizer.get_feature_names_out(), (X.shape[1], len(TOPICS))
print(f"{X.shape[0]:,} definitions, {X.shape[1]:,} words, {X.nnz:,} entries\n")


def report(name, model):
    print(f"{name:<38} test accuracy {np.mean(model.predict(test_X) == test_y):.3f}")


report("Naive Bayes", lj.solve(lj.MultinomialNaiveBayes(*sizes), X, y, smoothing=0.1).model)
search = lj.cross_validate(lj.LogisticRegression(*sizes), X, y, grid={"l2": [1e-4, 1e-5]}, folds=3)
report(f"Logistic regression, l2 = {search.best['l2']:.0e}", search.solution.model)

penalties = [1e-3, 3e-4, 1e-4]
fits = lj.path(lj.LogisticRegression(*sizes), X, y, l1=penalties)
models = [jax.tree.map(lambda leaf, i=i: leaf[i], fits.model) for i in range(len(penalties))]
for l1, model in zip(penalties, models, strict=True):
    report(f"Lasso, l1 = {l1:.0e}: {np.count_nonzero(np.any(model.weight, 0)):,} words", model)

print("\nThe most telling words")
for topic, weight in zip(TOPICS.values(), np.asarray(models[1].weight), strict=True):
    print(f"{topic:>8}: {', '.join(words[np.argsort(-weight)[:8]])}")
