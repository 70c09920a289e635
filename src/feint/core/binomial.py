"""Exact one-sided confidence bounds on a proportion (Clopper and Pearson 1934)."""


def compute_upper_bound(success_count: float, trial_count: int, confidence: float = 0.95) -> float:
    """Return the proportion at which `success_count` or fewer successes have probability 1 - `confidence`."""
    if success_count >= trial_count:
        return 1.0
    if success_count == 0:
        return 1 - (1 - confidence) ** (1 / trial_count)
    from scipy.special import betaincinv  # slow to import

    return float(betaincinv(success_count + 1, trial_count - success_count, confidence))


def compute_lower_bound(success_count: float, trial_count: int, confidence: float = 0.95) -> float:
    return 1 - compute_upper_bound(trial_count - success_count, trial_count, confidence)
