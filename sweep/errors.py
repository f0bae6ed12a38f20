"""The error of a sweep that could not finish through no mistake in its input."""


class TrialsFailed(Exception):
    """Some trials did not finish. The finished ones are kept, and no decision is made without the rest."""
