"""The exceptions that stand for a mistake in a user's files, flags or data."""


class CupressoError(RuntimeError):
    """A mistake in a file, a flag or the data. The message says where it is and how to fix it."""


class Diverged(CupressoError):
    """Training has produced NaN or infinity."""


def about_layer(location: object, name: str, message: str) -> str:
    """Return `message` with the prefix `net.prototxt:41: layer "conv2": `."""
    return f'{location}: layer "{name}": {message}'
