"""The summary, the wins and the breakdowns of a comparison, on reports with known scores."""

import json
import pickle
import re

import numpy as np
import pytest

import ganeval
from ganeval.cli import main

COUNT = 40
DIFFICULTY = np.random.default_rng(0).uniform(0, 10, COUNT)  # It hides a small gap unless prompts are paired.
PROMPTS = [f"prompt {index}" for index in range(COUNT)]


def create_report(prompts=PROMPTS, metadata=None, higher_is_better=False, **scores_by_metric):
    metadata = metadata or [{}] * len(prompts)
    samples = [ganeval.Sample(index, prompt, metadata=metadata[index]) for index, prompt in enumerate(prompts)]
    report = ganeval.Report.from_samples(samples)
    for name, scores in scores_by_metric.items():
        meanings = {"mean": ganeval.Meaning("a score", name.capitalize(), higher_is_better=higher_is_better)}
        values = [{name: float(score)} for score in scores]
        report.add_result(name, ganeval.Result({"mean": np.mean(scores)}, values, meanings=meanings))
    return report


def create_scores(offset, seed):
    """Return scores whose mean is exactly `offset` above that of the prompts' difficulty."""
    noise = np.random.default_rng(seed).normal(0, 0.3, COUNT)
    return DIFFICULTY + offset + noise - noise.mean()


def compare_offsets(*offsets):
    """Compare the models a, b, c and so on. Each argument has one model's offsets of "flaws" and "edits"."""
    reports = {}
    for index, (flaw_offset, edit_offset) in enumerate(offsets):
        flaws = create_scores(flaw_offset, 2 * index + 1)
        edits = create_scores(edit_offset, 2 * index + 2)
        reports["abcd"[index]] = create_report(flaws=flaws, edits=edits)
    return ganeval.compare_reports(reports)


def find_table(comparison, title):
    (table,) = (table for table in comparison if table.title == title)
    return table


@pytest.mark.parametrize(
    ("offsets", "pattern"),
    [
        ([(1, 1), (0, 0)], r"b is better than a on “Flaws” \(.*40 prompts\) and “Edits” \(.*\)\."),
        ([(0, 0), (1, 0)], r"a is better than b on “Flaws” \(.*\)\. It is not clearly better or worse on “Edits”\."),
        ([(0, 1), (1, 0)], r"The scores disagree: a is better than b on “Flaws” .*; b is better than a on “Edits” .*"),
        ([(0.08, 0), (0, 0)], r"There is no clear winner between a and b: about \d+ more prompts .* of b over a .*"),
        ([(0, 0), (0, 0)], r"There is no clear winner between a and b: if they really are this close, .*"),
        ([(1, 1), (2, 2), (0, 0)], r"c is the best of the 3 models: better than a and b on “Flaws” and “Edits”\."),
        ([(1, 0), (0, 1), (0, 0)], r"c is the best .*: better than a on “Flaws”, and than b on “Edits”\."),
        ([(2, 2), (0, 0), (0.08, 0)], r"There is no clear winner between b and c: about .* a is worse than [bc]\."),
        ([(0.2, 0), (0.1, 0), (0.15, 0)], r"There is no clear winner among a, b and c: about .* of b over c .*"),
        ([(0, 1), (1, 0), (2, 2)], r"The scores disagree: .* c is worse than [ab]\."),
    ],
)
def test_summary_states_verdict(offsets, pattern):
    comparison = compare_offsets(*offsets)
    assert re.fullmatch(pattern, comparison.summary), comparison.summary
    assert " ".join(str(comparison).split()).startswith(comparison.summary)


@pytest.mark.parametrize("seed", range(40))
def test_verdict_does_not_depend_on_report_order(seed):
    rng = np.random.default_rng(seed)
    reports = {}
    for name in ("m1", "m2", "m3", "m4"):
        flaws, edits = DIFFICULTY + rng.normal(0, 0.15, (2, 1)) + rng.normal(0, 0.3, (2, COUNT))
        reports[name] = create_report(flaws=flaws, edits=edits)
    verdicts = []
    for ordered_reports in (reports, dict(reversed(reports.items()))):
        opening = ganeval.compare_reports(ordered_reports).summary.partition(":")[0]
        verdicts.append(sorted(re.findall(r"\w+", opening)))
    assert verdicts[0] == verdicts[1]


@pytest.mark.parametrize("model_count", [2, 4])
def test_equal_models_rarely_get_a_verdict(model_count):
    rng = np.random.default_rng(0)
    summaries = []
    for _ in range(200):
        reports = {}
        for index in range(model_count):
            reports[str(index)] = create_report(flaws=rng.exponential(size=COUNT), edits=rng.random(COUNT) < 0.3)
        summaries.append(ganeval.compare_reports(reports).summary)
    assert np.mean([" is better" in text or " is worse" in text or " is the best" in text for text in summaries]) < 0.08


def test_direction_decides_winner_and_wins():
    reports = {
        "low": create_report(higher_is_better=True, quality=[0] * 30 + [1] * 10),
        "high": create_report(PROMPTS[::-1], higher_is_better=True, quality=[0] * 3 + [1] * 37),
    }
    comparison = ganeval.compare_reports(reports)
    assert comparison.summary.startswith("high is better than low on “Quality” (0.925 against 0.25")
    assert comparison[0].rows == [["quality/mean", 0.25, 0.925, "higher", "Quality"]]
    assert find_table(comparison, "Wins by prompt").rows == [["Quality", "high", "low", 30, 7, 3]]
    assert pickle.loads(pickle.dumps(comparison)).summary == comparison.summary


def test_two_prompts_are_too_few():
    reports = {name: create_report(PROMPTS[:2], edits=[score] * 2) for name, score in (("a", 1), ("b", 0))}
    assert "about 4 more prompts" in ganeval.compare_reports(reports).summary  # The sign test needs 6.


def test_few_prompts_with_several_images_are_strata():
    prompts = ["cat", "dog"] * 20
    noise = np.random.default_rng(0).normal(0, 0.3, (2, COUNT))
    baseline_scores, candidate_scores = np.tile([0, 10], 20) + noise + [[0.5], [0]]
    reports = {"a": create_report(prompts, flaws=baseline_scores), "b": create_report(prompts, flaws=candidate_scores)}
    assert re.fullmatch(r"b is better .* 40 and 40 images\)\.", ganeval.compare_reports(reports).summary)


def test_caveats_name_different_prompts_and_disqualifying_findings():
    other_prompts = [f"other {index // 2}" for index in range(COUNT)]
    reports = {"a": create_report(flaws=DIFFICULTY + 9), "b\x1b": create_report(other_prompts, flaws=DIFFICULTY)}
    reports["b\x1b"].findings.append(ganeval.Finding("copies", "", disqualifies=True))
    summary = ganeval.compare_reports(reports).summary
    assert "from 40 and 20 prompts" in summary
    assert "findings include “copies”" in summary
    assert "different prompts" in summary
    assert summary.isprintable()


def test_scalar_without_interval_is_named_but_does_not_decide():
    reports = {"a": create_report(flaws=DIFFICULTY), "b": create_report(flaws=DIFFICULTY + 1)}
    for report, value in zip(reports.values(), (20, 10), strict=True):
        meanings = {"count": ganeval.Meaning("a count", detail=True), "gap": ganeval.Meaning("a distance", "Gap")}
        report.add_result("stub", ganeval.Result({"count": 5, "gap": value}, meanings=meanings))
    summary = ganeval.compare_reports(reports).summary
    assert summary.startswith("a is better than b")
    assert "b leads on “Gap” (10 against 20 for a), which has no interval" in summary


@pytest.fixture
def categorised_reports():
    """Model b is better only on animals, and only a's report has metadata."""
    metadata = [
        {"id": index, "category": "animals" if index < 25 else "food", "tags": ["all", f"tag {index % 30}"]}
        for index in range(COUNT)
    ]
    improvement = np.arange(COUNT) < 25
    return {
        "a": create_report(metadata=metadata, flaws=create_scores(0, 1)),
        "b": create_report(flaws=create_scores(0, 2) - improvement),
    }


def test_categorical_column_is_broken_down_by_default(categorised_reports):
    comparison = ganeval.compare_reports(categorised_reports)
    assert [table.title for table in comparison[1:-1]] == ["Wins by prompt", "Flaws by category"]
    animals, food = comparison[2].rows
    expected_means = [np.mean([s.flaws for s in report.samples[:25]]) for report in categorised_reports.values()]
    assert animals == ["animals", 25, *map(pytest.approx, expected_means), "b"]
    assert food[:2] == ["food", 15]
    assert food[-1] == "unclear"


def test_any_column_can_be_requested(categorised_reports):
    rows = find_table(ganeval.compare_reports(categorised_reports, by="Tags"), "Flaws by tags").rows
    assert rows[0][:2] == ["all", COUNT]
    assert len(rows) == 31
    with pytest.raises(ValueError, match=r"by must name one of .*'category'.*, got 'topic'"):
        ganeval.compare_reports(categorised_reports, by="topic")


def test_command_takes_names_and_columns(categorised_reports, capsys):
    for name, report in categorised_reports.items():
        report.save(name)
    main(["compare", "a", "b", "--names", "base", "tuned", "--by", "tags"])
    stdout = capsys.readouterr().out
    assert stdout.startswith("tuned is better than base")
    assert "Flaws by tags" in stdout

    main(["compare", "a", "b", "--json"])
    assert json.loads(capsys.readouterr().out)[-1]["rows"] == [[ganeval.compare_reports(categorised_reports).summary]]
    for names in (["base"], ["base", "base"], ["base", " "]):
        with pytest.raises(SystemExit, match="--names must be 2 distinct names"):
            main(["compare", "a", "b", "--names", *names])
