from hypothesis import HealthCheck, settings


def seeded(examples):
    """The same examples in every run, and no check that depends on the clock."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
