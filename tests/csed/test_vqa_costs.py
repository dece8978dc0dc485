import random

import pytest
from helpers import ConstantDetector, evaluate_images

import ganeval


class StubJudge:
    """Answers "no" to the questions that contain any of `rejected_texts`, and "yes" to the others."""

    def __init__(self, *rejected_texts):
        self.rejected_texts = rejected_texts
        self.calls = []

    def __call__(self, image, questions):
        self.calls.append(list(questions))
        return [0.0 if any(text in question for text in self.rejected_texts) else 1.0 for question in questions]


def evaluate_with_judge(images, prompts, labels, judge):
    detector = ConstantDetector(*labels, vocabulary=["dog", "cat", "person", "horse", "bird"])
    return evaluate_images(images[: len(prompts)], ganeval.ConceptDistance(detector, judge=judge), prompts=prompts)


def format_concept_edits(sample):
    return [str(edit) for edit in sample.edits if edit.kind not in ("prompt", "phrase")]


@pytest.mark.parametrize(
    ("prompt", "labels", "rejected_texts", "expected_edits", "expected_missing"),
    [
        ("a lighthouse", [], [], [], []),
        ("a lighthouse", [], ["lighthouse"], ["insert lighthouse"], ["lighthouse"]),
        ("a wooden cube", [], ["wooden"], ["make cube wooden"], []),
        ("a wooden cube", [], ["cube"], ["insert cube"], ["cube"]),
        ("a woman riding a horse", ["person", "horse"], ["riding"], ["make woman ride horse"], []),
        ("a pelican", ["bird"], ["pelican"], ["bird → pelican"], []),
        ("a baby panda", [], ["baby"], ["panda → baby panda"], []),
        ("a baby panda", [], ["panda"], ["insert baby panda"], ["baby panda"]),
        ("a dog", [], [], [], []),
        ("a dog", [], ["picture"], ["redraw dog"], []),
        ("a dog", [], ["dog"], ["insert dog"], ["dog"]),
        ("three dogs", ["dog", "dog"], [], ["insert dog"], ["dog"]),
        ("three dogs", ["dog"], [], ["insert dog"], ["dog"]),
        ("three dogs", ["dog"], ["two"], ["insert dog", "insert dog"], ["dog", "dog"]),
        ("a dog", ["dog", "cat"], [], [], []),
        ("a dog", ["dog", "person"], ["picture"], ["delete person"], []),
        ("two dogs", ["dog", "dog", "dog"], [], ["delete dog"], []),
    ],
)
def test_answers_determine_edits(real, prompt, labels, rejected_texts, expected_edits, expected_missing):
    (sample,) = evaluate_with_judge(real, [prompt], labels, StubJudge(*rejected_texts)).samples
    assert format_concept_edits(sample) == expected_edits
    assert sample.missing == expected_missing


def test_synonyms_are_counted_under_most_frequent_name(real):
    prompts = ["a bucket", "a pail", "a bucket", "a frog", "a hippo", "a hippopotamus", "an alien"]
    report = evaluate_with_judge(real, prompts, [], StubJudge("?"))
    missing_counts = {row.concept: row.missing for row in report.top_missing()}
    assert missing_counts == {"bucket": 3, "hippo": 2, "frog": 1, "alien": 1}
    assert format_concept_edits(report.samples[1]) == ["insert bucket"]


def test_question_about_mass_noun_has_no_article(real):
    (sample,) = evaluate_with_judge(real, ["a lighthouse on grass"], [], StubJudge()).samples
    assert "is there a lighthouse? 100%" in sample.answers
    assert "is there grass? 100%" in sample.answers


def test_judge_is_called_once_per_image_with_unique_questions(real):
    judge = StubJudge()
    evaluate_with_judge(real, ["a woman riding a brown horse near a lighthouse"] * 2, ["person"], judge)
    assert len(judge.calls) == 2
    questions = judge.calls[0]
    assert len(questions) > 4
    assert len(set(questions)) == len(questions)


def test_cost_equals_sum_of_edit_costs_for_random_answers(real):
    rng = random.Random(0)

    def answer_randomly(image, questions):
        return [rng.random() for _ in questions]

    phrases = ["a dog", "two cats", "a wooden cube", "a red bird", "a man riding a horse", "no people", "a tall tower"]
    prompts = [" and ".join(rng.sample(phrases, rng.randint(1, 4))) for _ in range(100)]
    for sample in evaluate_with_judge(real, prompts, ["dog", "cat", "bird"], answer_randomly).samples:
        assert sample.csed == pytest.approx(sum(edit.cost for edit in sample.edits))
        assert all(edit.cost >= 0 for edit in sample.edits)
        assert "prompt" not in [edit.kind for edit in sample.edits[:-1]]


def test_error_types_are_distinguished(real):
    prompts = ["a lighthouse"] + ["three dogs"] * 4 + ["a wooden cube"] * 3
    report = evaluate_with_judge(real, prompts, ["dog"], StubJudge("lighthouse", "wooden", "two"))
    assert report.samples[0].absent == ["lighthouse"]
    assert report.samples[1].too_few == ["dog"]
    assert report.samples[-1].wrong_attribute == ["cube"]
    assert [row.concept for row in report.top_missing()] == ["dog", "lighthouse"]
    assert report.tables["csed/wrong_attributes"].rows == [["cube", 3, 3, "make cube wooden"]]
    assert report.scalars["csed/too_few/dog"] == 1
    assert report.scalars["csed/skill/objects"] == 7 / 8
    assert report.scalars["csed/skill/counts"] == 0
    assert report.scalars["csed/skill/attributes"] == 0


@pytest.mark.parametrize(
    ("prompt", "expected_missing"),
    [
        ("an emoji of a panda", ["panda"]),
        ("a canopy of cloth", ["canopy"]),
        ("a pile of wood", ["wood"]),
        ("a knife used for cutting bread", ["knife"]),
    ],
)
def test_medium_material_and_purpose_are_never_missing(real, prompt, expected_missing):
    (sample,) = evaluate_with_judge(real, [prompt], [], StubJudge("?")).samples
    assert sample.missing == expected_missing


def create_constant_judge(probability):
    return lambda image, questions: [probability] * len(questions)


@pytest.mark.parametrize("probability", [0.9, 0.99])
def test_confident_answers_give_no_edit_at_any_prompt_length(real, probability):
    phrases = ["a dog", "a wooden cube", "a tall tower", "a lighthouse", "a green field", "an old bridge"]
    prompts = [" near ".join(phrases[:count]) for count in range(1, len(phrases) + 1)]
    report = evaluate_with_judge(real, prompts, ["dog"], create_constant_judge(probability))
    assert [sample.edits for sample in report.samples] == [[]] * len(prompts)
    assert report.summary.startswith("100% of the samples match their prompt")


def test_equal_doubt_costs_no_more_in_longer_prompt(real):
    prompts = ["a dog" + " near a tall tower and a lighthouse" * count for count in range(6)]
    costs = [sample.csed for sample in evaluate_with_judge(real, prompts, ["dog"], create_constant_judge(0.8)).samples]
    assert costs[0] > 0
    assert costs == sorted(costs, reverse=True)


@pytest.mark.parametrize(
    ("rejected_text", "expected_edit"),
    [("show two brown horses", "match “two brown horses”"), ("horses by a", "match the whole prompt")],
)
def test_mismatch_names_its_wording_and_costs_less_than_missing_object(real, rejected_text, expected_edit):
    prompts = ["two brown horses by a lighthouse"]
    (sample,) = evaluate_with_judge(real, prompts, ["horse", "horse"], StubJudge(rejected_text)).samples
    assert [str(edit) for edit in sample.edits if edit.kind in ("phrase", "prompt")] == [expected_edit]
    assert sample.edits[-1].cost < 1


def test_missing_object_takes_cost_of_mismatch(real):
    (sample,) = evaluate_with_judge(real, ["a dog"], [], StubJudge("dog")).samples
    assert [str(edit) for edit in sample.edits] == ["insert dog"]
    assert 1 < sample.csed < 2


def test_prompt_question_has_quoted_text_and_no_markup(real):
    judge = StubJudge()
    evaluate_with_judge(real, ["(a shop:1.3) with 'Open' on it <lora:x:1>, 8k"], [], judge)
    assert judge.calls[0][-1] == "does this picture show a shop with 'open' on it, 8k?"


def test_concept_of_one_prompt_ranks_after_concept_of_several(real):
    prompts = ["a piano"] * 8 + ["a dog", "one dog"] + ["a dog near a tower"] * 8

    def answer(image, questions):
        return [float(any("tower" in question for question in questions))] * len(questions)

    report = evaluate_with_judge(real, prompts, [], answer)
    assert [row[:3] for row in report.top_missing()] == [("dog", 2, 10), ("piano", 8, 8)]
    assert "the top missing concept is “dog”" in report.summary


def test_list_of_judges_combines_log_odds_in_any_order(real):
    judges = [create_constant_judge(0.9), StubJudge("lighthouse"), create_constant_judge(0.1)]
    report = evaluate_with_judge(real, ["a lighthouse"], [], judges)
    reversed_report = evaluate_with_judge(real, ["a lighthouse"], [], judges[::-1])
    assert "is there a lighthouse? 2%" in report.samples[0].answers
    assert reversed_report.settings == report.settings
    assert reversed_report.samples[0].csed == pytest.approx(report.samples[0].csed)


@pytest.mark.parametrize("judges", [[], [None]])
def test_list_without_judge_is_rejected(judges):
    with pytest.raises(ValueError, match="at least one judge"):
        ganeval.ConceptDistance(judge=judges)
