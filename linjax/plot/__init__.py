"""Pictures of models and fits, on matplotlib: `pip install "linjax[plot]"`.

Each function draws on `ax`, or on a new figure, and returns the axes. Names are drawn as plain
text, so a dollar sign is a dollar sign.
"""

from .._extras import require_extra

require_extra("plot", "matplotlib", "matplotlib")

from ._fits import cross_validation_curve, odds_ratios, training_curve  # noqa: E402
from ._maps import correspondence_map, decision_regions, projection  # noqa: E402
from ._paths import path  # noqa: E402

__all__ = [
    "correspondence_map",
    "cross_validation_curve",
    "decision_regions",
    "odds_ratios",
    "path",
    "projection",
    "training_curve",
]
