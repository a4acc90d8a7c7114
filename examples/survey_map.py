"""From a survey's categories to a map: the 1996 American National Election Study.

Writes survey_map.png. The data ships with statsmodels.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import anes96

import linjax as lj
from linjax import plot

PARTIES = ["strong Democrat", "Democrat", "independent", "Republican", "strong Republican"]
VIEWS = ["far left", "left", "centre-left", "centre", "centre-right", "right", "far right"]
ITEMS = {
    "PID": "party",
    "selfLR": "own views",
    "ClinLR": "Clinton's views",
    "DoleLR": "Dole's views",
    "educ": "education",
}

survey = anes96.load_pandas().data
codes = (survey[list(ITEMS)] - survey[list(ITEMS)].min()).to_numpy(int)
levels, vote = codes.max(0) + 1, survey["vote"].to_numpy(int)

# Two questions: their table of counts.
party = survey["PID"].map({0: 0, 1: 1, 2: 1, 3: 2, 4: 3, 5: 3, 6: 4})  # Leaners join their party.
table = pd.crosstab(party, survey["selfLR"])
pair = lj.solve(lj.CorrespondenceAnalysis(*table.shape, num_components=2), table).model
share = pair.eigenvalues.sum() / pair.total_inertia
print(f"Party by views: two axes hold {share:.0%} of the inertia.")

# All five at once. This map never sees the vote.
respondents = lj.solve(lj.QuantificationIII(levels, num_components=2), codes).model

# Which answers tell the vote?
held_out = np.arange(len(vote)) % 3 == 0
voting = lj.solve(lj.QuantificationII(levels, 2), codes, vote, sample_weight=~held_out).model
accuracy = np.mean(voting.predict(codes[held_out]) == vote[held_out])
majority = np.bincount(vote[held_out]).max() / held_out.sum()
print(f"Held-out votes predicted: {accuracy:.0%}, against {majority:.0%} for the larger class.")
for name, extent in zip(ITEMS.values(), voting.item_ranges[:, 0], strict=True):
    print(f"  {name:16} range of scores {extent:.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(13, 5.5), layout="constrained")
plot.correspondence_map(pair, row_names=PARTIES, column_names=VIEWS, ax=left)
left.set_title("Party and political views")
plot.projection(respondents, codes, vote, class_names=["Clinton", "Dole"], ax=right)
right.set_title("Respondents, placed by five answers and marked by their vote")
figure.savefig("survey_map.png", dpi=120)
