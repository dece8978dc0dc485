"""The targets that prompts are parsed into. The expected values were labelled by a language model."""

import random

import pytest

import ganeval
from ganeval.csed.prompts.parser import parse_prompt
from ganeval.csed.prompts.questions import build_question_set
from ganeval.csed.taxonomy.vocabulary import COCO_LABELS

METRIC = ganeval.ConceptDistance()


def format_target(target):
    """Format a target as "dog" (at least one), "2 dog" (at least two), "=2 dog" (exactly two) or "red dog"."""
    count = ""
    if target.is_exact:
        count = f"={target.count}"
    elif target.count > 1:
        count = str(target.count)
    colours = "/".join(target.colours)
    return f"{count}{colours} {target.name}".strip()


def format_parsed_prompt(prompt):
    parsed = parse_prompt(prompt, METRIC.vocabulary)
    targets = [format_target(target) for target in parsed.required_targets]
    relations = [
        f"{subject.name} {relation} {landmark.name}" for subject, relation, landmark in parsed.spatial_relations
    ]
    return ", ".join(targets + relations)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("several geese and three knives", "2 bird, =3 knife"),
        ("twenty-one sheep", "=21 sheep"),
        ("half a dozen doughnuts", "=6 donut"),
        ("at least 3 boats", "3 boat"),
        ("a pair of skis and a pair of cups", "skis, =2 cup"),
        ("two slices of pizza", "pizza"),
        ("a flock of sheep", "2 sheep"),
        ("a 2 year old boy beside a 747 jet", "person, airplane"),
        ("a fire truck at a bus stop", "truck"),
        ("a carrot cake under an apple tree", "cake"),
        ("a sea horse, a bird house and a white horse", "white horse"),
        ("a laptop computer and a tv remote", "laptop, remote"),
        ("a bear's face in a child's bedroom", "bear"),
        ("a boy ties his shoes", "person"),
        ("children bowl at an alley", "2 person"),
        ("a bear trains a dog", "bear, dog"),
        ("the sun sinks behind a ship", "boat"),
        ("a remote village", ""),
        ("two oranges and an orange cup", "=2 orange, orange cup"),
        ("a yellow orange", "yellow orange"),
        ("a man and his dog. The dog is asleep.", "person, dog"),
        ("a cat chasing another cat", "cat, cat"),
        ("dog, cute dog, fluffy dog", "dog"),
        ("a mother and her baby", "person, person"),
        ("a giraffe and her baby", "giraffe"),
        ("a cat or a dog", "cat or dog"),
        ("a room without cats or dogs", "=0 cat, =0 dog"),
        ("no cars and a bus", "=0 car, bus"),
        ("a man not wearing a tie", "person, =0 tie"),
        ("a dog that is not looking at a cat", "dog"),
        ("a brown and white cow next to a small, red truck", "brown/white cow, red truck"),
        ("the bus is red", "red bus"),
        ("a white man with a golden retriever and a blue-eyed cat", "person, dog, cat"),
        ("a cup to the right of a laptop", "cup, laptop, cup right of laptop"),
        ("a cat on the left and a dog on the right", "cat, dog, cat left of dog"),
        ("a kite above a bench", "kite, bench, kite above bench"),
        ("a poodle, a taxi, an ostrich and a basketball", "dog, car, bird, sports ball"),
        ("a man playing basketball", "person"),
        ("a whale and a snowflake with Batman and Robin in a western lounge", ""),
        ("an impressionist painting of a coffee mug on a pool table", "cup"),
        ("fruit in a vehicle", "fruit, vehicle"),
        ("a mouse eating cheese", ""),
        ("a mouse on a desk", "mouse"),
        ("a cloud shaped like an elephant", ""),
        ("a seat for one person", ""),
        ("a sign that says 'cat crossing'", ""),
        ("1girl, solo, cat ears, holding umbrella, masterpiece", "=1 person, umbrella"),
        ("((red car:1.3)), (dog:0), <lora:cat:0.8>, 8k --ar 16:9 --no people", "red car, =0 person"),
        ("portrait of a horse, by Dog Walker, in the style of a painter", "horse"),
        ("a cat\nNegative prompt: dog", "cat"),
        ("A DOG AND TWO CATS", "dog, =2 cat"),
        (["dog", "dog", "red bus", "lighthouse"], "dog, dog, red bus"),
        ({"dog": 2, "cat": 0}, "=2 dog, =0 cat"),
        (
            {
                "include": [
                    {"class": "cup", "count": 2},
                    {"class": "tv", "count": 1, "color": "red", "position": ["below", 0]},
                ],
                "exclude": [{"class": "cup", "count": 3}],
            },
            "=2 cup, red tv, tv below cup",
        ),
    ],
)
def test_parse_prompt_extracts_targets_and_relations(prompt, expected):
    assert format_parsed_prompt(prompt) == expected


@pytest.mark.parametrize("label", COCO_LABELS)
def test_coco_label_has_synset_and_parses_to_itself(label):
    primary_sense = METRIC.vocabulary.find_senses(label)[0]
    assert METRIC.hierarchy.compute_depth(primary_sense) >= 3
    assert format_parsed_prompt(f"a photo of a {label}") == label


@pytest.mark.parametrize(
    "prompt", ["", "  ", "🐶🐱", "一只狗", "un chat dans une voiture car il pleut", "A million ants", None]
)
def test_prompt_without_targets_has_no_cost(prompt):
    comparison = METRIC.compare(["dog"], prompt)
    has_text = bool(prompt and prompt.strip())
    assert comparison.cost is None
    assert not comparison.missing
    assert bool(comparison.unchecked) == has_text


def test_very_large_count_is_treated_as_plural():
    assert METRIC.compare([], "a million dogs").missing == ["dog", "dog"]


def test_repeated_tags_merge_into_one_target():
    assert METRIC.compare(["dog"], "a dog, " * 2000).cost == 0


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        pytest.param("dog " * 25_000, "100,000 characters, over the limit", id="length"),
        pytest.param({"dog": 10**9}, "1,000,000,000, over the limit", id="concept_count"),
        pytest.param("50 dogs and another " * 100, "5,000 objects, over the limit", id="total_count"),
    ],
)
def test_prompt_over_limit_is_rejected(prompt, message):
    with pytest.raises(ValueError, match=message):
        METRIC.compare([], prompt)


def test_random_token_sequences_parse_without_error():
    function_words = "a the no not and or by as to left right on of is another without"
    quantifiers = "two 0 3 1,000 half dozen pair more than"
    content_words = "red orange dog dogs sheep hot man photo table mouse food ski very"
    symbols = "'s ' , . - ( ) : <lora:x> \" ² ½ ١ é #"
    tokens = [*f"{function_words} {quantifiers} {content_words} {symbols}".split(), "\ud800", "\n"]
    rng = random.Random(0)
    for _ in range(4000):
        separator = rng.choice([" ", " ", "-", ""])
        prompt = separator.join(rng.choices(tokens, k=rng.randrange(9)))
        comparison = METRIC.compare(["dog", "red bus"], prompt)
        assert comparison.cost is None or comparison.cost >= len(comparison.missing), prompt


@pytest.mark.parametrize(
    ("prompt", "expected_counts"),
    [
        ("2-3 dogs", [2, 3]),
        ("two or three dogs", [2, 3]),
        ("at least three dogs", [3, 4, 5]),
        ("fewer than three dogs", [1, 2]),
        ("up to 3 dogs", [1, 2, 3]),
    ],
)
def test_counts_within_range_have_zero_cost(prompt, expected_counts):
    zero_cost_counts = [count for count in range(1, 6) if METRIC.compare(["dog"] * count, prompt).cost == 0]
    assert zero_cost_counts == expected_counts


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("a no-nonsense dog", ["dog"]), ("the skull of vertebrates", []), ("a puppy", ["dog"]), ("a sofa", ["couch"])],
)
def test_missing_objects_use_detector_labels(prompt, expected):
    assert METRIC.compare([], prompt).missing == expected


def list_entity_names(prompt):
    parsed = parse_prompt(prompt, METRIC.vocabulary)
    return [entity.name for entity in build_question_set(parsed, METRIC.vocabulary).entities]


@pytest.mark.parametrize(
    ("prompt", "expected_names"),
    [
        ("an instrument with keys, hammers and dampers", []),
        ("A tool for cutting paper and cardboard", []),
        ("A vehicle consisting of a frame, a saddle and two wheels", ["vehicle"]),
        ("A large mammal with a trunk and tusks", ["mammal"]),
        ("a machine with a cat inside", ["cat"]),
        ("a vehicle with a ladder", ["vehicle", "ladder"]),
        ("a dog with a stick, typically in a forest", ["dog", "stick", "forest"]),
        ("a knight, sword, castle, architecture, soft light, cyberpunk, 8k", ["person", "sword", "castle"]),
        ("statues of hands, feet, and ears, white, huge", ["statue", "foot", "ear"]),
        ("a lamp and a shadow", ["lamp", "shadow"]),
        ("Average man mugshot photo", ["person"]),
        ("tiger portrait", ["tiger"]),
        ("impressionist portrait", []),
    ],
)
def test_parts_of_definitions_and_style_tags_are_not_objects(prompt, expected_names):
    assert list_entity_names(prompt) == expected_names


@pytest.mark.parametrize("prompt", ["A device for measuring time", "An electrical device for measuring time."])
def test_defined_object_is_not_extra(prompt):
    comparison = METRIC.compare(["clock"], prompt)
    assert comparison.extra == []
    assert comparison.edits == []
