"""Cox's two instruments (Vovk et al. 2003, section 4.4): `python docs/examples/cox.py`.

A coin toss selects the instrument that reads an unknown bit. One misreads 1% of the bits and the
other 5%. The significance level is 0.5% for the first, and 3% for the second.
"""

import numpy as np

from conformal import Predictor

TRIAL_COUNT = 40_000
LEVELS = {"precise": 0.005, "rough": 0.03}


def compute_error_rates(taxonomy):
    rng = np.random.default_rng(0)
    bits, is_rough = rng.integers(2, size=(2, TRIAL_COUNT))
    misread_rates = np.where(is_rough, 0.05, 0.01)
    readings = bits ^ (rng.random(TRIAL_COUNT) < misread_rates)
    instruments = np.where(is_rough, "rough", "precise")
    # The misread rates are known, so the features are the probabilities of 0 and 1.
    probability_of_one = np.where(readings, 1 - misread_rates, misread_rates)
    features = np.column_stack([1 - probability_of_one, probability_of_one])
    model = Predictor(labels=[0, 1], measure="lac", taxonomy=taxonomy)
    p_values = model.run_online(features, bits, {"instrument": instruments})
    true_p_values = p_values[np.arange(TRIAL_COUNT), bits]
    return {
        name: (true_p_values[instruments == name] <= level).mean() for name, level in LEVELS.items()
    }


if __name__ == "__main__":
    for title, taxonomy in [
        ("One type", []),
        ("One type per instrument", ["attribute:instrument"]),
    ]:
        print(title)
        for name, rate in compute_error_rates(taxonomy).items():
            print(f"  {name:8} error rate {rate:.2%}, significance level {LEVELS[name]:.1%}")
