"""The exceptions that stand for a mistake in a user's files, flags or data."""


class CupressoError(RuntimeError):
    """Its message gives the place, the fact and the remedy, and is shown with no traceback."""


class Diverged(CupressoError):
    """Training has led to NaN or infinity."""


def about_layer(location: object, name: str, message: str) -> str:
    """Return `message` with the prefix `net.prototxt:41: layer "conv2": `."""
    return f'{location}: layer "{name}": {message}'
