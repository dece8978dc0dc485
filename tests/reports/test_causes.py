import pytest

from ganeval.reports.causes import add_cause
from ganeval.results import Finding

INDICES = list(range(100))


@pytest.mark.parametrize(
    ("cause_kind", "cause_indices", "symptom_kind", "symptom_indices", "is_linked"),
    [
        ("blur", INDICES[:30], "missing concept", INDICES[:20], True),
        ("blur", INDICES[:30], "missing concept", INDICES[25:45], False),
        ("repeats", INDICES, "missing concept", INDICES[:20], False),
        ("colour", INDICES, "wrong count", INDICES[:20], False),
        ("repeats", INDICES[:90], "dropped modes", [], True),
        ("repeats", INDICES[:25], "dropped modes", [], False),
        ("blur", INDICES, "a custom kind", INDICES, False),
    ],
)
def test_symptom_needs_possible_cause_on_same_samples(
    cause_kind, cause_indices, symptom_kind, symptom_indices, is_linked
):
    cause = Finding(cause_kind, "Cause.", cause_indices)
    symptom = Finding(symptom_kind, "Symptom.", symptom_indices)
    assert (cause_kind in add_cause(symptom, [cause, symptom], INDICES).text) == is_linked
    assert add_cause(cause, [cause, symptom], INDICES) == cause
