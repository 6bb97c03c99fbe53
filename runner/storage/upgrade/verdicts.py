"""Keeps the verdicts of stored runs as they were."""


def seeds_for_equivalence(defaults_revision: int) -> int | None:
    """Returns the seeds that `equivalent` took when such runs were made, or None if today's number holds."""
    return 2 if defaults_revision < 3 else None
