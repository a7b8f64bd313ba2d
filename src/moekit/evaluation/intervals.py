"""Rates with 95% confidence intervals, computed from running sums.

Tokens of one document are correlated, so the standard error is clustered by document.
"""

from typing import NamedTuple

import numpy as np

MIN_DOCUMENTS = 8
"""With fewer documents than this, the clusters are windows."""


class RatioEstimator:
    """Estimates `sum(hits) / sum(trials)`, with an error from the variation between clusters."""

    def __init__(self) -> None:
        self.num_clusters = 0
        self._sums: list[np.ndarray] = [np.zeros(())] * 5

    def add(self, hits: np.ndarray, trials: float) -> None:
        """Add one cluster. Each element of `hits` has a rate of its own."""
        terms = hits, trials, np.square(hits, dtype=float), hits * trials, trials**2
        self._sums = [total + term for total, term in zip(self._sums, terms, strict=True)]
        self.num_clusters += 1

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rate and the half-width of its interval, which is NaN for a single cluster."""
        hits, trials, hit_squares, cross_terms, trial_squares = self._sums
        degrees_of_freedom = np.float64(self.num_clusters - 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            rate = hits / trials
            residuals = (hit_squares - 2 * rate * cross_terms + rate**2 * trial_squares).clip(0)
            standard_error = np.sqrt(residuals * self.num_clusters / degrees_of_freedom) / trials
        return rate, standard_error * _student_t_quantile(int(degrees_of_freedom))


class _Document(NamedTuple):
    id: int
    hits: np.ndarray
    trials: float


class RateEstimator:
    """Estimates a rate from windows that arrive in order, clustered by document if possible."""

    def __init__(self) -> None:
        self._windows = RatioEstimator()
        self._documents = RatioEstimator()
        self._current: _Document | None = None

    def add(self, document: int, hits: np.ndarray, trials: float) -> None:
        self._windows.add(hits, trials)
        current = self._current
        if current and current.id == document:
            self._current = _Document(document, current.hits + hits, current.trials + trials)
        else:
            self._finish_document()
            self._current = _Document(document, hits, trials)

    def select_clusters(self) -> tuple[str, RatioEstimator]:
        """Return the unit of clustering and its estimator. No window may be added afterwards."""
        self._finish_document()
        if self._documents.num_clusters >= MIN_DOCUMENTS:
            return "documents", self._documents
        return "windows", self._windows

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rate and the half-width of its interval."""
        _, estimator = self.select_clusters()
        return estimator.estimate()

    def _finish_document(self) -> None:
        if self._current:
            self._documents.add(self._current.hits, self._current.trials)
        self._current = None


def _student_t_quantile(df: int) -> float:
    """Return the 97.5th percentile of Student's t distribution, to within half a percent."""
    if df < 4:
        return (np.nan, 12.706, 4.303, 3.182)[df]
    return 1.96 + 2.372 / df + 2.823 / df**2 + 2.556 / df**3
