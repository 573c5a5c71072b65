"""Suggest the name that a misspelt one was meant to be."""

import difflib
from collections.abc import Iterable


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean "x"?' for the closest choice, or "" if none is close."""
    stem = _stem(word)
    by_stem = {_stem(choice): choice for choice in choices}
    close = difflib.get_close_matches(stem, by_stem, n=1, cutoff=0.75)
    if not close and len(stem) >= 3:
        close = sorted((longer for longer in by_stem if longer.startswith(stem)), key=len)
    return f' Did you mean "{by_stem[close[0]]}"?' if close else ""


def _stem(name: str) -> str:
    # With their common ending left on, all the settings blocks of a layer would look alike.
    return name.lower().removesuffix("_params").removesuffix("_param")
