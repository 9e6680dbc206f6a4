"""Tests and intervals for an error rate."""

from scipy.special import bdtr, bdtrc, betaincinv

NOISE_LEVEL = 0.001  # two-sided, for all types together


def compute_binomial_tail(errors: int, trials: int, level: float) -> float:
    """Return the upper tail if the error rate exceeds `level`, else the lower, as in the papers."""
    if errors > trials * level:
        return float(bdtrc(errors - 1, trials, level))
    return float(bdtr(errors, trials, level))


def compute_confidence_interval(errors: float, trials: float) -> list[float]:
    """Return the 95% Clopper-Pearson interval of the error rate."""
    lower = betaincinv(errors, trials - errors + 1, 0.025) if errors else 0
    upper = betaincinv(errors + 1, trials - errors, 0.975) if errors < trials else 1
    return [float(lower), float(upper)]
