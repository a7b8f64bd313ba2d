"""Rates with 95% intervals over documents, from running sums."""

import numpy as np

FEWEST_DOCUMENTS = 8
"""With fewer, the intervals are over windows."""


class RatioEstimator:
    """A ratio of sums, whose error comes from how its clusters differ."""

    def __init__(self) -> None:
        self.num_clusters = 0
        self._sums: list[np.ndarray] = [np.zeros(())] * 5

    def add(self, hits: np.ndarray, trials: float) -> None:
        terms = hits, trials, np.square(hits, dtype=float), hits * trials, trials**2
        self._sums = [total + term for total, term in zip(self._sums, terms, strict=True)]
        self.num_clusters += 1

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        """The rate, and half of its interval, which is NaN for a single cluster."""
        hits, trials, hit_squares, products, trial_squares = self._sums
        freedom = np.float64(self.num_clusters - 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            rate = hits / trials
            scatter = (hit_squares - 2 * rate * products + rate**2 * trial_squares).clip(0)
            error = np.sqrt(scatter * self.num_clusters / freedom) / trials
        return rate, error * _student(int(freedom))


class RateEstimator:
    """Takes windows in order, and groups them into documents."""

    def __init__(self) -> None:
        self._windows, self._documents = RatioEstimator(), RatioEstimator()
        self._open: tuple[int, np.ndarray, float] | None = None

    def add(self, document: int, hits: np.ndarray, trials: float) -> None:
        self._windows.add(hits, trials)
        if self._open and self._open[0] == document:
            self._open = document, self._open[1] + hits, self._open[2] + trials
        else:
            self._close()
            self._open = document, hits, trials

    def select_clusters(self) -> tuple[str, RatioEstimator]:
        """What the intervals are over. No window may follow."""
        self._close()
        if self._documents.num_clusters >= FEWEST_DOCUMENTS:
            return "documents", self._documents
        return "windows", self._windows

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        return self.select_clusters()[1].estimate()

    def _close(self) -> None:
        if self._open:
            self._documents.add(*self._open[1:])
        self._open = None


def _student(freedom: int) -> float:
    """The 97.5th percentile of t, to within half a percent."""
    if freedom < 4:
        return (np.nan, 12.706, 4.303, 3.182)[freedom]
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
