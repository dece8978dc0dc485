"""Measure CSED's agreement with human ratings.

    python benchmarks/csed_human_agreement.py GENERATED [--judges NAME ...]

GENERATED has a metadata.jsonl. Each row has an image's prompt, and a human `rating` of their alignment from 1 to 5.
It may also have other metrics' scores, as `peers`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy import stats

import ganeval

MIN_GOOD_RATING = 4.5
MAX_BAD_RATING = 2.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("generated", type=Path)
    parser.add_argument("--judges", nargs="+", default=["auto"])
    args = parser.parse_args()

    lines = (args.generated / "metadata.jsonl").read_text(encoding="utf-8").splitlines()
    row_by_file_name = {row["file_name"]: row for row in map(json.loads, lines)}
    metric = ganeval.ConceptDistance(judge=None if args.judges == ["none"] else args.judges)
    report = ganeval.evaluate(ganeval.from_images(args.generated), [metric])
    samples = [sample for sample in report.scored_samples if sample.csed is not None]
    rows = [row_by_file_name[sample.name] for sample in samples]

    ratings = np.array([row["rating"] for row in rows])
    costs = np.array([sample.csed for sample in samples], float)
    word_counts = [len(sample.prompt.split()) for sample in samples]
    print(f"Scored {len(samples)} of {len(report.samples)} images in {report.seconds:.0f} s.")
    print(f"Spearman with the prompt's length, CSED: {stats.spearmanr(costs, word_counts).statistic:.3f}")
    print(f"Spearman with human ratings, CSED: {-stats.spearmanr(costs, ratings).statistic:.3f}")
    for metric_name in rows[0].get("peers", {}):
        scores = [row["peers"][metric_name] for row in rows]
        print(f"Spearman with human ratings, {metric_name}: {stats.spearmanr(scores, ratings).statistic:.3f}")

    has_missing = np.array([bool(sample.missing) for sample in samples])
    has_edit = np.array([any(edit.kind != "delete" for edit in sample.edits) for sample in samples])
    for label, mask in (("good", ratings >= MIN_GOOD_RATING), ("bad", ratings <= MAX_BAD_RATING)):
        print(f"A concept is reported missing in {has_missing[mask].mean():.0%} of {mask.sum()} {label} images.")
        print(f"An edit other than a deletion is reported in {has_edit[mask].mean():.0%} of them.")


if __name__ == "__main__":
    main()
