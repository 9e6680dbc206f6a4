"""A conformal test martingale for each type, which detects a loss of exchangeability.

Under exchangeability, the smoothed p-values of examples just before they are learned are
independent and uniform (Vovk et al. 2003), so any density on [0, 1] is a fair bet. These gain only
on small p-values: large ones do not violate validity, and occur after every recovery until the
anomalous examples are evicted.
"""

import numpy as np

from conformal.alarms.compiled import compiled
from conformal.alarms.detector import AlarmTransition, ChangeDetector, require_same_length
from conformal.arrays import Floats, Ints

# Each bet is 1 − π + π κ p^(κ − 1): a fraction π of the p-values is distributed as U^(1/κ).
_BETS = np.array(
    [  # π, κ, weight
        (1.0, 0.15, 2),
        (1.0, 0.4, 1),
        (1.0, 0.7, 1),
        (1.0, 0.9, 1),
        (0.25, 0.15, 2),
        (0.03, 0.15, 1),
    ]
)
_MIN_P_VALUE = 1e-300


class DriftAlarm(ChangeDetector):
    """Raises at most one false alarm in `threshold` examples on average, over all types.

    >>> alarm = DriftAlarm(threshold=1e6)
    >>> p_values = np.array([0.5, 0.001, 0.002, 0.001, 0.001])
    >>> alarm.observe_p_values(np.array([0, 1, 1, 1, 1]), p_values)
    [AlarmTransition(row=4, type=1, firing=True)]
    """

    def __init__(self, threshold: float) -> None:
        super().__init__(_BETS[:, 2], threshold)

    def observe_p_values(
        self, types: Ints, p_values: Floats, days: Ints | None = None
    ) -> list[AlarmTransition]:
        """Update with smoothed p-values in learning order. `days` lets idle alarms expire."""
        require_same_length(types, p_values, days)
        if not (valid := (p_values >= 0) & (p_values <= 1)).all():
            raise ValueError(f"p_values must be between 0 and 1, got {p_values[~valid][0]}")
        return self._apply_bets(types, _compute_log_bets(p_values), days)


@compiled
def _compute_log_bets(p_values: Floats) -> Floats:
    log_bets = np.empty((len(p_values), len(_BETS)))
    for trial in range(len(p_values)):
        log_p = np.log(max(p_values[trial], _MIN_P_VALUE))
        for bet in range(len(_BETS)):
            share, power = _BETS[bet, 0], _BETS[bet, 1]
            log_density = np.log(power) + (power - 1) * log_p
            log_bets[trial, bet] = (
                log_density if share == 1 else np.log(1 - share + share * np.exp(log_density))
            )
    return log_bets
