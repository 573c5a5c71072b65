"""Text files that list an image and its labels on each line."""

import re
from dataclasses import dataclass

from ...errors import CupressoError
from ...files import StrPath
from ..images import ENCODINGS
from .lists import numbered_lines

_IMAGE_ENDING = re.compile(rf"\.(?:{'|'.join(ENCODINGS)})(?=\s|$)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ListedPair:
    name: str
    label: str  # a file's name or a number, or empty in a list without labels
    line: int


def read_pair_list(path: StrPath, expected: str, needs_label: bool = True) -> list[ListedPair]:
    """`expected` says what a line holds. As in the forks, a name cannot hold a space."""
    pairs = []
    for line, text in numbered_lines(path, f"a list with {expected}"):
        words = text.split()
        if len(words) == 2 or (len(words) == 1 and not needs_label):
            pairs.append(ListedPair(words[0], words[1] if needs_label else "", line))
        else:
            raise CupressoError(
                f'{path}:{line}: expected {expected}, but found "{text[:200]}". '
                "Put a space between names, and none within one."
            )
    return pairs


def read_loose_pairs(path: StrPath, expected: str) -> list[ListedPair]:
    """Read lines whose label may be missing. Both may hold spaces if the name is an image's."""
    pairs = []
    for line, text in numbered_lines(path, expected):
        ending = _IMAGE_ENDING.search(text)
        fields = (text[: ending.end()], text[ending.end() :]) if ending else text.rsplit(maxsplit=1)
        pairs.append(ListedPair(fields[0], "".join(fields[1:]).strip(), line))
    return pairs
