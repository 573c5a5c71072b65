"""The exceptions that stand for a mistake in a user's files, flags or data."""


class CupressoError(RuntimeError):
    """Its text names the place, the fact and the remedy, and is shown without a traceback."""


class Diverged(CupressoError):
    """Training has led to NaN or infinity."""
