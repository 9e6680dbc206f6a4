"""The slow teacher (Vovk et al. 2003, section 4.5): `python docs/examples/slow_teacher.py`.

Each digit's label arrives five trials late. Under `delay:5` the errors are still independent.
"""

import numpy as np
from sklearn.datasets import load_digits

from conformal import Predictor

DELAY = 5

images, digits = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(digits))
images, digits = images[order], digits[order]

model = Predictor(labels=range(10), measure="nearest-neighbour", taxonomy=[f"delay:{DELAY}"])
error_count = 0
for trial, image in enumerate(images):
    if trial >= DELAY:
        model.learn([images[trial - DELAY]], [digits[trial - DELAY]])
    region = model.predict_batch([image], first_trial=trial)
    error_count += str(digits[trial]) not in region.sets[0]
error_rate = error_count / len(digits)
print(f"{error_count} errors in {len(digits)} trials: {error_rate:.1%}, significance level 5.0%")
