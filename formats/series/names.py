"""The names of columns: how they are compared, and which of them stand for a role."""

import re
import unicodedata
from collections.abc import Sequence

# Each list is in order of preference, since "y" may as well be an axis of a sensor.
LABELS = ("label", "labels", "class", "class_label", "target", "category", "activity", "y")
IDS = ("series_id", "sample_id", "case_id", "id", "series", "sample", "case", "instance")

_NUMBERED = r"(_?(id|no|nr|num|number|index|name))?"
_UNIT = (
    r"(_in)?(_(s|secs?|seconds|ms|msec|millis|milliseconds|us|\u00b5s|ns|min|minutes|h|hours|days"
    r"|hh|mm|ss|utc|local|unix|iso|idx|index|point))*"
)
_PART = re.compile(
    rf"(window|segment|sequence|recording|record|session|trial|run|repetition|file){_NUMBERED}"
)
_SUBJECT = re.compile(rf"(subject|subj|participant|user|person|patient|volunteer){_NUMBERED}")
_TIME = re.compile(
    rf"time{_UNIT}|([a-z_]+_)?(time_?stamps?|date_?time)(_[a-z_]+)?|time_?step|step|date"
    rf"|(unix|epoch|elapsed|utc|local|arrival|creation|sample)_?time{_UNIT}"
    rf"|(seconds_)?elapsed{_UNIT}"
)
_SHORT_TIME = re.compile(rf"(t|ts|epoch|frame|seconds|secs?|ms|millis|milliseconds){_UNIT}")
_IN_BRACKETS = re.compile(r"[(\[].*")
_INDEX = re.compile(r"|index|idx|row|unnamed_\d+|.+_id")
_SENSORS = ("ch", "chan", "channel", "sensor", "axis", "acc", "gyro", "emg", "eeg", "ecg", "lead")
_MAX_LISTED = 12


def key_of(name: str) -> str:
    """Return the form in which names are compared. Case and spaces or underscores do not count."""
    return unicodedata.normalize("NFC", name).strip().lower().replace(" ", "_")


def words_of(name: str) -> str:
    """Return the name's words joined by underscores, so that "Time (s)" is "time_s"."""
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def is_id(name: str) -> bool:
    return words_of(name) in IDS


def is_part(name: str) -> bool:
    """Return whether the column numbers parts of a study, such as sessions, trials or windows."""
    return _PART.fullmatch(words_of(name)) is not None


def is_subject(name: str) -> bool:
    return _SUBJECT.fullmatch(words_of(name)) is not None


def is_time(name: str) -> bool:
    return _TIME.fullmatch(words_of(_IN_BRACKETS.sub("", name))) is not None


def may_be_time(name: str) -> bool:
    """Return whether the column is the time if no other is. "T" may also be a temperature."""
    return _SHORT_TIME.fullmatch(words_of(name)) is not None


def is_index(name: str) -> bool:
    """Return whether the column numbers rows or things. pandas and R save an index with no name."""
    return _INDEX.fullmatch(words_of(name)) is not None


def is_metadata(name: str) -> bool:
    return is_id(name) or is_part(name) or is_subject(name) or is_time(name)


def stem_of(name: str) -> str:
    return re.sub(r"[\d\W_]+", "", name.lower())


def are_steps(names: Sequence[str]) -> bool:
    """Return whether the names number the steps of a series, as t0, t1, t2 and dates do."""
    stems = {stem_of(name) for name in names}
    return len(names) > 1 and len(stems) == 1 and stems.isdisjoint(_SENSORS)


def numbered_order(names: Sequence[str]) -> list[int]:
    """Return the order of the numbers in which the names end, or else the order as it is."""
    matches = [re.fullmatch(r"(\D+)(\d{1,9})", key_of(name)) for name in names]
    found = [match for match in matches if match]
    if len(found) < len(names) or len({match[1] for match in found}) != 1:
        return list(range(len(names)))
    return sorted(range(len(names)), key=lambda place: int(found[place][2]))


def places_of(wanted: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Return the place in `names` of each wanted name, or None if one is absent or ambiguous."""
    for convert in (str, key_of):
        keys, own = list(map(convert, wanted)), list(map(convert, names))
        if keys == own:
            return list(range(len(names)))
        places = {key: place for place, key in enumerate(own)}
        if len(places) == len(own) and len(set(keys)) == len(keys) and set(keys) <= set(own):
            return [places[key] for key in keys]
    return None


def listed(names: Sequence[str]) -> str:
    """Return the names in quotes, less the middle of a long list."""
    if len(names) > _MAX_LISTED:
        return f"{listed(names[:3])} ... {listed(names[-1:])} ({len(names)} in all)"
    return ", ".join(f'"{name[:40]}"' for name in names) or "none"
