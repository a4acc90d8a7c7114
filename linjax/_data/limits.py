"""The quick refusal of work that would not fit in memory."""

import math

# A 20,000 x 20,000 matrix: 1.6 GB in float32, of which a factorisation holds several copies.
MAX_ENTRIES = 400_000_000


def require_room(what: str, shape: tuple[int, ...], alternative: str) -> None:
    """Raise `ValueError` if an array of `shape` is past the limit, naming the alternative."""
    entries = math.prod(shape)
    if entries > MAX_ENTRIES:
        size = " x ".join(f"{length:,}" for length in shape)
        raise ValueError(
            f"{what} would have {size} entries ({entries * 4 / 1e9:,.1f} GB in float32), past the "
            f"limit of {MAX_ENTRIES:,} entries. {alternative}"
        )
