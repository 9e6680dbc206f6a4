"""The experiments of "Mondrian Confidence Machine" (Vovk, Lindsay, Nouretdinov, Gammerman 2003)."""

from typing import NamedTuple

import numpy as np
from scipy.stats import binom, binomtest

from benchmarks.data import shuffle_examples
from benchmarks.tables import format_markdown_table
from conformal import Predictor

SHUFFLES = 5
TABLE_1 = [0.84, 0.95, 5.60, 8.37, 10.56, 11.73, 2.76, 4.55, 9.46, 3.78]
TABLE_2 = [24.10, 63.04, 1.47]
BOOLEAN_ATTRIBUTES = [
    "sex", "on thyroxine", "query on thyroxine", "on antithyroid medication", "sick", "pregnant",
    "thyroid surgery", "I131 treatment", "query hypothyroid", "query hyperthyroid", "lithium",
    "goitre", "tumor", "hypopituitary", "psych",
]  # fmt: skip


class Run(NamedTuple):
    objects: np.ndarray
    labels: np.ndarray
    p_values: np.ndarray

    def get_errors(self, level=0.05):
        return self.p_values[np.arange(len(self.labels)), self.labels] <= level

    def get_curves(self, level=0.05, label=None):
        """Return masks of errors, multiple regions and empty regions, by trial."""
        sizes, has_label = (self.p_values > level).sum(axis=1), self.labels == label
        rows = np.array([self.get_errors(level), sizes > 1, sizes == 0])
        return rows if label is None else rows[:, has_label]


def run_shuffles(data, taxonomy, attribute=None):
    """Run the on-line protocol on each shuffle. "attribute:a" reads the column `attribute`."""
    runs = []
    for seed in range(SHUFFLES):
        objects, labels = shuffle_examples(data, seed)
        model = Predictor(
            measure="nearest-neighbour",
            labels=range(labels.max() + 1),
            adaptive=False,
            taxonomy=taxonomy,
            seed=seed,
        )
        attributes = None if attribute is None else {"a": objects[:, attribute]}
        runs.append(Run(objects, labels, model.run_online(objects, labels, attributes)))
    return runs


def count_errors(runs, select_rows):
    """Count errors and trials over all `runs`, in the mask that `select_rows(run)` returns."""
    errors = np.concatenate([run.get_errors()[select_rows(run)] for run in runs])
    return int(errors.sum()), len(errors)


def format_class_table(one_type_runs, by_label_runs, paper_rates):
    rows = []
    for label, paper_rate in enumerate(paper_rates):
        (errors, trials), (by_label_errors, _) = (
            count_errors(runs, lambda run, label=label: run.labels == label)
            for runs in (one_type_runs, by_label_runs)
        )
        size, mean_errors = trials // SHUFFLES, round(errors / SHUFFLES)
        tail = min(binom.cdf(mean_errors, size, 0.05), binom.sf(mean_errors - 1, size, 0.05))
        test = binomtest(by_label_errors, trials, 0.05).pvalue
        ours, ours_by_label = (f"{100 * count / trials:.2f}" for count in (errors, by_label_errors))
        rows.append(
            [label, size, f"{paper_rate:.2f}", ours, f"{tail:.1e}", ours_by_label, f"{test:.2f}"]
        )
    header = ["class", "size", "paper, errors (%)", "ours, one type (%)", "binomial tail"]
    return format_markdown_table([*header, "ours, by label (%)", "two-sided p-value"], rows)


def format_attribute_table(data, one_type_runs):
    rows = []
    for column, name in enumerate(BOOLEAN_ATTRIBUTES, start=1):
        size = int(data[0][:, column].sum())
        if size >= 100:
            rates = [
                np.divide(
                    *count_errors(runs, lambda run, column=column: run.objects[:, column] == 1)
                )
                for runs in (one_type_runs, run_shuffles(data, ["attribute:a"], column))
            ]
            rows.append([name, size, *(f"{100 * rate:.1f}" for rate in rates)])
    return format_markdown_table(
        ["attribute set", "size", "one type (%)", "by that attribute (%)"], rows
    )
