"""Reruns both papers' experiments and writes docs/papers.md with its plots: `make papers`."""

import argparse
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from benchmarks.data import (
    load_thyroid,
    load_usps,
    load_usps_split,
    parse_data_directory,
    shuffle_examples,
)
from benchmarks.papers import mondrian, transduction

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
CURVES = [("errors", "tab:red", "-"), ("multiple", "black", "--"), ("empty", "tab:blue", "-.")]


def save_figure(figure, name):
    (DOCS_DIRECTORY / "figures").mkdir(exist_ok=True)
    figure.savefig(DOCS_DIRECTORY / "figures" / f"{name}.png", dpi=80, metadata={"Software": None})


def plot_curves(name, panels):
    """A panel is a title, a significance level, and rows of errors, multiple and empty."""
    figure = Figure(figsize=(3.3 * len(panels), 3.1), layout="constrained")
    for axes, (title, level, rows) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for row, (label, colour, style) in zip(rows, CURVES, strict=False):
            axes.plot(np.cumsum(row), style, color=colour, label=label, linewidth=1.2)
        axes.plot([0, len(rows[0])], [0, level * len(rows[0])], ":", color="grey", label="level")
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("trials")
    figure.axes[0].legend(frameon=False, fontsize=8)
    save_figure(figure, name)


def plot_p_values(pairs):
    figure = Figure(figsize=(6.6, 3.1), layout="constrained")
    for axes, limit in zip(figure.subplots(1, 2), (1.02, 0.1), strict=True):
        axes.plot(*pairs.T, ".", markersize=3)
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.set(xlim=(0, limit), ylim=(0, limit), xlabel="rankmax", ylabel="semi-Bonferroni")
    save_figure(figure, "transduction-3")


def run_mondrian_experiments(directory):
    digits, patients = load_usps(directory), load_thyroid(directory)
    (one_type, by_digit), (one_type_thyroid, by_class) = (
        [mondrian.run_shuffles(data, taxonomy) for taxonomy in ([], ["label"])]
        for data in (digits, patients)
    )
    plot_curves(
        "mondrian-7-9",
        [
            ("7: USPS at 1%", 0.01, one_type[0].get_curves(0.01)),
            ("8: USPS at 5%", 0.05, one_type[0].get_curves()),
            ("9: thyroid at 5%", 0.05, one_type_thyroid[0].get_curves()),
        ],
    )
    plot_curves(
        "mondrian-10-13",
        [
            ("10: digit 5, one type", 0.05, one_type[0].get_curves(label=5)),
            ("11: digit 5, by label", 0.05, by_digit[0].get_curves(label=5)),
            ("12: thyroid class 1, one type", 0.05, one_type_thyroid[0].get_curves(label=1)),
            ("13: thyroid class 1, by label", 0.05, by_class[0].get_curves(label=1)),
        ],
    )
    return {
        "at_one_percent": 100
        * np.mean([run.get_curves(0.01).mean(axis=1) for run in one_type], axis=0),
        "table_1": mondrian.format_class_table(one_type, by_digit, mondrian.TABLE_1),
        "table_2": mondrian.format_class_table(one_type_thyroid, by_class, mondrian.TABLE_2),
        "attributes": mondrian.format_attribute_table(patients, one_type_thyroid),
    }


def run_transduction_experiments(directory):
    digits, methods = (
        shuffle_examples(load_usps(directory)),
        ["rankmax", "semi-bonferroni", "bonferroni"],
    )
    pairs = transduction.run_online_batches(*digits, 2, [*methods, "ranksum"], [])
    codes, codes_by_label = (
        transduction.run_online_batches(*digits, 5, methods, taxonomy)
        for taxonomy in ([], ["label"])
    )
    plot_curves(
        "transduction-2-4", [(f"{name}, k = 2", 0.05, rows) for name, rows in pairs.items()]
    )
    plot_curves("zip-codes", [(f"{name}, k = 5", 0.05, rows) for name, rows in codes.items()])
    plot_p_values(transduction.compute_p_value_pairs(*digits))
    split = load_usps_split(directory)
    return {
        "euclidean": 100 * transduction.measure_nearest_neighbour_error(*split, tangent=False),
        "tangent": 100 * transduction.measure_nearest_neighbour_error(*split, tangent=True),
        "pairs": transduction.format_batch_table(pairs),
        "codes": transduction.format_batch_table(codes),
        "codes_by_label": transduction.format_batch_table(codes_by_label),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=parse_data_directory, required=True)
    directory = parser.parse_args().data
    print("Running the experiments. The transductive ones take several minutes.")
    results = run_mondrian_experiments(directory) | run_transduction_experiments(directory)
    template = Path(__file__).with_name("page.md.jinja").read_text()
    page = jinja2.Template(template, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    (DOCS_DIRECTORY / "papers.md").write_text(page.render(results))
    print(f"Wrote {DOCS_DIRECTORY / 'papers.md'}")


main()
