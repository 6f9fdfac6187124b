"""How long to wait before trying again."""

FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 60


def backoff(failures: int, *, jitter: float) -> float:
    """Seconds to wait after so many failures in a row. `jitter` is from 0 to 1."""
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 20), LONGEST_BACKOFF) * (1 + jitter) / 2
