"""Give a user's duck-typed object the interface of its base class. No other module probes for optional members."""

import difflib
import hashlib
import re
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ganeval.protocols import BaseDetector, BaseJudge, BaseMetric, BaseSource, Detector, Judge, Metric, Source

MIN_MISSPELLING_SIMILARITY = 0.85
MIN_CHECKED_NAME_LENGTH = 6  # Shorter names resemble unrelated ones: "name" and "names".
# A duck-typed source's other attributes, such as `device`, may mean something else.
SOURCE_MEMBERS = (
    "size",
    "prompts",
    "draw",
    "name",
    "live",
    "modules",
    "batch_size",
    "classes",
    "value_range",
    "has_inputs",
    "has_targets",
)
# From the root of a POSIX, home, Windows or UNC path to its last separator. Directory names may contain spaces.
_ABSOLUTE_DIRECTORY = re.compile(r"(?<![\w./\\])(?:~?/(?![/\s])|(?<=file:)/|[A-Za-z]:[\\/]|\\\\)(?:.*[\\/](?=.))?")


def adapt_source(source: Source) -> BaseSource:
    _check_required_members(
        source,
        ("size", "prompts", "draw"),
        "source must be a result of from_generator, from_function, from_images or from_pipeline, or an object with "
        "size, prompts and draw",
    )
    if isinstance(source, BaseSource):
        _warn_of_misspelt_members(source, BaseSource, _list_members(BaseSource))
        return source
    _warn_of_misspelt_members(source, BaseSource, SOURCE_MEMBERS)
    return _create_adapter(source, BaseSource, SOURCE_MEMBERS)


def adapt_metric(metric: Metric) -> BaseMetric:
    _check_required_members(
        metric, ("name", "measure", "summarise"), "A metric must be an object with name, measure and summarise"
    )
    members = _list_members(BaseMetric)
    _warn_of_misspelt_members(metric, BaseMetric, members)
    return metric if isinstance(metric, BaseMetric) else _create_adapter(metric, BaseMetric, members)


def adapt_detector(detector: Detector) -> BaseDetector:
    _check_required_members(
        detector, ("vocabulary", "__call__"), "detector must be a model name or a callable with a vocabulary of labels"
    )
    members = _list_members(BaseDetector)
    _warn_of_misspelt_members(detector, BaseDetector, members)
    return _create_adapter(detector, BaseDetector, ("__call__", *members), name=_get_recorded_name(detector))


def adapt_judge(judge: Judge) -> BaseJudge:
    _check_required_members(judge, ("__call__",), "judge must be a model name, None or a callable(image, questions)")
    return _create_adapter(judge, BaseJudge, ("__call__", "to"), name=_get_recorded_name(judge))


def is_movable(model: BaseDetector | BaseJudge) -> bool:
    """Return whether `model` overrides `to`."""
    return getattr(model.to, "__func__", None) not in (BaseDetector.to, BaseJudge.to)


def _check_required_members(instance: Any, members: Sequence[str], requirement: str) -> None:
    if isinstance(instance, type):
        raise TypeError(f"{requirement}, got the class {instance.__name__} and not an instance of it.")
    missing_members = [member for member in members if not hasattr(instance, member)]
    if missing_members:
        raise TypeError(f"{requirement}, got {type(instance).__name__}, which lacks {', '.join(missing_members)}.")


def _create_adapter(instance: Any, base_class: Any, members: Sequence[str], **overrides: Any) -> Any:
    """Return a `base_class` object that reads each of `members` from `instance`, if that has it, at every access."""

    def create_property(member: str) -> property:
        return property(lambda _: getattr(instance, member))

    namespace = {member: create_property(member) for member in members if hasattr(instance, member)}
    return type(f"{type(instance).__name__}Adapter", (base_class,), namespace | overrides)()


@lru_cache
def _list_members(base_class: type) -> tuple[str, ...]:
    names = {*vars(base_class), *base_class.__annotations__}
    return tuple(sorted(name for name in names if not name.startswith("_")))


def _warn_of_misspelt_members(instance: Any, base_class: type, members: Sequence[str]) -> None:
    """Warn of a name that resembles an undefined one of `members`, whose default would otherwise apply silently."""
    user_classes = [cls for cls in type(instance).__mro__ if not cls.__module__.startswith(("ganeval.", "torch."))]
    if type(instance) not in user_classes:
        return
    definitions: dict[str, Any] = {}
    for owner in (*reversed(user_classes), instance):
        definitions |= getattr(owner, "__dict__", {})
    other_names = [name for name in definitions if name not in members and not name.startswith("_")]

    for member in members:
        if member in definitions or len(member) < MIN_CHECKED_NAME_LENGTH:
            continue
        # `n_classes` is not a misspelling of `classes`, nor is the flag `finished` one of the method `finish`.
        candidates = [name for name in other_names if not name.endswith(f"_{member}")]
        if callable(getattr(base_class, member, None)):
            candidates = [name for name in candidates if callable(definitions[name])]
        for name in difflib.get_close_matches(member, candidates, 1, MIN_MISSPELLING_SIMILARITY):
            # An object may be adapted by several callers. With one location, Python shows the warning only once.
            warnings.warn(f"{type(instance).__name__}.{name} is ignored. Did you mean {member}?", stacklevel=1)


def _get_recorded_name(model: Any) -> str:
    """Return a name without directories, since reports get shared. A hash keeps different paths distinct."""
    name = str(getattr(model, "name", None) or getattr(model, "__qualname__", type(model).__qualname__))
    redacted_name = _ABSOLUTE_DIRECTORY.sub("", name)
    if redacted_name == name:
        return name
    name_hash = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
    return f"{redacted_name} {name_hash[:12]}"
