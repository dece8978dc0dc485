"""The sentences that open a comparison: the better model, or how many more prompts would identify it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ganeval.reports.contrasts import Contrast, Score, select_significant_contrasts
from ganeval.reports.report_data import ReportData
from ganeval.reports.text import format_cell, format_number
from ganeval.samples import format_prompt
from ganeval.stats.differences import estimate_additional_count

MAX_ADDITIONAL_COUNT = 10_000

_Wins = Mapping[tuple[str, str], list[Contrast]]  # The significant contrasts, by the winner's and the loser's name.


def summarise_comparison(
    reports: Mapping[str, ReportData], contrasts: Sequence[Contrast], untested_scores: Sequence[Score]
) -> str:
    """Summarise `contrasts`. `untested_scores` are scalars without an interval, which never decide the verdict."""
    sentences = _describe_verdict(list(reports), contrasts) if contrasts else []
    sentences += [_describe_untested_score(reports, score) for score in untested_scores]
    sentences = sentences or ["The reports have no score in common."]
    sentences += _list_caveats(reports, contrasts)
    summary = " ".join(sentences)
    return format_cell(summary, len(summary))  # A name may contain control characters.


def _describe_verdict(names: list[str], contrasts: Sequence[Contrast]) -> list[str]:
    wins: dict[tuple[str, str], list[Contrast]] = {}
    for contrast in select_significant_contrasts(contrasts):
        wins.setdefault(contrast.ranking, []).append(contrast)

    # One model dominates another if it wins on some score and loses on none.
    dominant_pairs = [(winner, loser) for winner, loser in wins if (loser, winner) not in wins]
    dominators = {loser: winner for winner, loser in dominant_pairs}
    contenders = [name for name in names if name not in dominators]
    if not contenders:  # Each model loses to another, on different scores.
        return [_describe_disagreement(wins, wins)]
    if len(contenders) == 1:  # Dominance is not transitive, so the only contender must also beat each model directly.
        leader = contenders[0]
        contenders = [name for name in names if (leader, name) not in dominant_pairs]
    if len(contenders) == 1:
        return _describe_best_model(contenders[0], wins, contrasts)

    disputed_pairs = [pair for pair in wins if pair not in dominant_pairs and set(pair) <= set(contenders)]
    if disputed_pairs:
        sentences = [_describe_disagreement(disputed_pairs, wins)]
    else:
        sentences = [_describe_open_verdict(contenders, wins, contrasts)]
    sentences += [f"{name} is worse than {dominators[name]}." for name in names if name not in contenders]
    return sentences


def _describe_best_model(name: str, wins: _Wins, contrasts: Sequence[Contrast]) -> list[str]:
    wins_by_loser = {loser: won for (winner, loser), won in wins.items() if winner == name}
    if len(wins_by_loser) == 1:
        sentences = [f"{_describe_win(*wins_by_loser.values())}."]
    else:
        losers_by_titles = defaultdict(list)
        for loser, won in wins_by_loser.items():
            losers_by_titles[_join_titles(contrast.score for contrast in won)].append(loser)
        clauses = [f"than {_join_words(losers)} on {titles}" for titles, losers in losers_by_titles.items()]
        sentences = [f"{name} is the best of the {len(wins_by_loser) + 1} models: better {', and '.join(clauses)}."]

    decided_scores = {contrast.score for won in wins_by_loser.values() for contrast in won}
    if other_scores := [contrast.score for contrast in contrasts if contrast.score not in decided_scores]:
        sentences.append(f"It is not clearly better or worse on {_join_titles(other_scores)}.")
    return sentences


def _describe_disagreement(pairs: Iterable[tuple[str, str]], wins: _Wins) -> str:
    return f"The scores disagree: {'; '.join(_describe_win(wins[pair]) for pair in pairs)}."


def _describe_win(contrasts: Sequence[Contrast]) -> str:
    winner, loser = contrasts[0].ranking
    return f"{winner} is better than {loser} on {_join_words(list(map(_describe_evidence, contrasts)))}"


def _describe_evidence(contrast: Contrast) -> str:
    values = [contrast.difference.baseline, contrast.difference.candidate]
    better, worse = map(format_number, sorted(values, reverse=contrast.score.higher_is_better))
    return f"“{contrast.score.title}” ({better} against {worse}, from {contrast.observations})"


def _describe_open_verdict(contenders: list[str], wins: _Wins, contrasts: Sequence[Contrast]) -> str:
    """Name the lead that the fewest additional observations would confirm against all other contenders."""
    opening = f"There is no clear winner {'between' if len(contenders) == 2 else 'among'} {_join_words(contenders)}"
    open_contrasts = [
        contrast for contrast in contrasts if set(contrast.ranking) <= set(contenders) and contrast.ranking not in wins
    ]
    scalable_contrasts = [contrast for contrast in open_contrasts if contrast.observations.is_scalable]
    if not scalable_contrasts:
        return f"{opening}. Score more images of each to narrow the intervals."

    leads: dict[tuple[Score, str], list[tuple[float, Contrast]]] = defaultdict(list)
    for contrast in scalable_contrasts:
        count = min(contrast.observations.counts)
        additional_count = estimate_additional_count(contrast.difference, count, len(contrasts), MAX_ADDITIONAL_COUNT)
        leads[contrast.score, contrast.ranking[0]].append((additional_count or math.inf, contrast))
    closest_leads = []
    for (_, leader), entries in leads.items():
        defeated_count = sum((leader, name) in wins for name in contenders)
        if len(entries) + defeated_count == len(contenders) - 1:
            closest_leads.append(max(entries, key=lambda entry: entry[0]))

    required_count, contrast = min(closest_leads, key=lambda entry: entry[0], default=(math.inf, scalable_contrasts[0]))
    unit = contrast.observations.unit
    if math.isinf(required_count):
        return f"{opening}: if they really are this close, even {MAX_ADDITIONAL_COUNT:,} more {unit} would not tell."
    leader, runner_up = contrast.ranking
    return (
        f"{opening}: about {_round_up(int(required_count)):,} more {unit} would tell, if the lead of {leader} over "
        f"{runner_up} on {_describe_evidence(contrast)} is real."
    )


def _round_up(count: int) -> int:
    """Keep two significant digits, since the estimate rests on a noisy difference."""
    step = 10 ** max(0, len(str(count)) - 2)
    return math.ceil(count / step) * step


def _describe_untested_score(reports: Mapping[str, ReportData], score: Score) -> str:
    values = {name: report.scalars[score.key] for name, report in reports.items()}
    leader, runner_up, *_ = sorted(values, key=values.__getitem__, reverse=score.higher_is_better)
    if values[leader] == values[runner_up]:
        return f"{leader} and {runner_up} tie on “{score.title}”, at {format_number(values[leader])}."
    evidence = f"{format_number(values[leader])} against {format_number(values[runner_up])} for {runner_up}"
    return f"{leader} leads on “{score.title}” ({evidence}), which has no interval to rule out chance."


def _list_caveats(reports: Mapping[str, ReportData], contrasts: Sequence[Contrast]) -> list[str]:
    """List what can give a model better scores although it is not better."""
    caveats = []
    for name, report in reports.items():
        kinds = dict.fromkeys(f"“{finding.kind}”" for finding in report.findings if finding.disqualifies)
        if kinds:
            caveats.append(
                f"The scores of {name} may mislead, because its findings include {_join_words(list(kinds))}."
            )

    prompt_sets = {
        name: {format_prompt(sample.prompt) for sample in report.samples} for name, report in reports.items()
    }
    for contrast in contrasts:
        is_paired = len(contrast.observations.counts) == 1
        if not is_paired and prompt_sets[contrast.baseline_name] != prompt_sets[contrast.candidate_name]:
            return [*caveats, "The reports have different prompts, which may explain a difference."]
    return caveats


def _join_titles(scores: Iterable[Score]) -> str:
    return _join_words([f"“{score.title}”" for score in dict.fromkeys(scores)])


def _join_words(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
