"""Skips the fields of a prototxt that the schema lacks, as OpenCV does."""

from collections.abc import Callable, Iterator

from google.protobuf.descriptor import Descriptor

from .diagnosis import shown
from .foreign import as_text
from .outline import Entry, line_at, outline

_MOST_LISTED = 8


def skip_unknown_fields(
    text: str, name: str, schema: Descriptor, warn: Callable[[str], None]
) -> str:
    """Return the text without them. Lines stay in place, and a layer's go to `unknown_fields`.

    Text that is broken, or is no net at all, is left for the parser to explain.
    """
    root = outline(text)
    layers = [x for x in root.children if x.name in ("layer", "layers") and not x.empty_list]
    found = list(_unknown(root, schema, len(text)))
    is_whole = all(x.end for x in layers) and all(x[-1].name.isidentifier() for x, _ in found)
    if not (layers and found and is_whole):
        return text
    edits, settings = [], dict[int, str]()
    for trail, stop in found:
        start, outer = trail[-1].start, trail[0]
        edits.append((start, stop, "\n" * text.count("\n", start, stop)))
        if outer.name == "layer" and outer.end and not outer.find("unknown_fields"):
            settings[outer.end - 1] = f"{settings.get(outer.end - 1, '')}{text[start:stop]}\n"
    edits += [(end, end, f" {as_text('unknown_fields', cut)}") for end, cut in settings.items()]
    pieces, done = [], 0
    for start, stop, replacement in sorted(edits):
        pieces += [text[done:start], replacement]
        done = stop
    paths = ([x.name for x in trail if x.name not in ("layer", "layers")] for trail, _ in found)
    names = list(dict.fromkeys(shown(".".join(path)) for path in paths))
    listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if names[_MOST_LISTED:] else "")
    line = line_at(text, edits[0][0])
    warn(f"{name}:{line}: skipping unknown field(s), as OpenCV does: {listed}.")
    return "".join([*pieces, text[done:]])


def _unknown(block: Entry, schema: Descriptor, length: int) -> Iterator[tuple[list[Entry], int]]:
    """Yield the way to each unknown field, and the offset at which it stops."""
    for entry, stop in block.spans(length):
        if (field := schema.fields_by_name.get(entry.name)) is None:
            yield [entry], stop
        elif field.message_type is not None:
            for trail, end in _unknown(entry, field.message_type, length):
                yield [entry, *trail], end
