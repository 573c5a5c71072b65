"""Text files that list an image and its labels on each line."""

from dataclasses import dataclass

from ...errors import CupressoError
from ...files import StrPath
from .lists import read_text


@dataclass(frozen=True, slots=True)
class ListedPair:
    image: str
    label: str  # a file's name or a number, or empty in a list without labels
    line: int


def read_pair_list(path: StrPath, expected: str, needs_label: bool = True) -> list[ListedPair]:
    """`expected` says what a line holds. As in the forks, a name cannot hold a space."""
    pairs = []
    for line, text in enumerate(read_text(path, f"a list with {expected}").split("\n"), start=1):
        words = text.split()
        if len(words) == 2 or (len(words) == 1 and not needs_label):
            pairs.append(ListedPair(words[0], words[1] if needs_label else "", line))
        elif words:
            raise CupressoError(
                f'{path}:{line}: expected {expected}, but found "{text.strip()[:200]}". '
                "Put a space between names, and none within one."
            )
    return pairs
