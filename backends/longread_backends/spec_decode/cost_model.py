"""An online estimate of how much draft tokens lengthen a decode step on this device at the current load."""

from collections.abc import Sequence

import numpy as np

MAX_DRAFT_TOKENS = 31  # With the newest token, a request has at most 32 rows in a decode step.

_DECAY_FACTOR = 0.99  # Each new step multiplies the weight of the earlier steps by this.
# The relative costs of a step, a request, a draft token and reading all experts.
_PRIOR_COEFFICIENTS = np.array([1, 0.1, 0.03, 2])
_PRIOR_WEIGHTS = np.array([0.1, 1, 30, 0.03])  # ridge penalties, as sums of squares; a few steps outweigh them
_REFIT_INTERVAL_STEPS = 8  # The first steps each refit; later ones share the cost of a fit.
_MAX_DURATION_RATIO = 3  # to the expected duration; a slower step compiled a kernel or was interrupted


class StepCostModel:
    """Fits duration = a + b * requests + c * draft tokens + d * fraction of experts read to recent decode steps.

    While a step is memory-bound, `a` dominates and drafts are nearly free. Once it is compute-bound, a draft token
    costs as much as a request's own token. In a mixture-of-experts model, the first few rows of a step cost the most.
    """

    def __init__(self, active_expert_ratio: float) -> None:
        """`active_expert_ratio` is the fraction of the experts that one token uses; 1 for a dense model."""
        self._active_expert_ratio = active_expert_ratio
        self._step_count = 0
        # The exponentially weighted X^T X and X^T y of the normal equations.
        self._gram_matrix = np.zeros((4, 4))
        self._moments = np.zeros(4)
        self._coefficients = _PRIOR_COEFFICIENTS
        self._draft_costs_by_request_count: dict[int, list[float]] = {}

    def record_step(self, request_count: int, draft_token_count: int, duration_seconds: float) -> None:
        """Add a decode step's timing to the fit, clamping outliers. `draft_token_count` is the total of the batch."""
        features = np.array(self._compute_features(request_count, draft_token_count))
        if self._moments[0]:
            mean_seconds = self._moments[0] / self._gram_matrix[0, 0]
            expected_seconds = max(features @ self._coefficients, mean_seconds)
            duration_seconds = min(duration_seconds, _MAX_DURATION_RATIO * expected_seconds)
        self._gram_matrix = _DECAY_FACTOR * self._gram_matrix + features[:, None] * features
        self._moments = _DECAY_FACTOR * self._moments + features * duration_seconds
        self._step_count += 1
        if self._step_count < _REFIT_INTERVAL_STEPS or self._step_count % _REFIT_INTERVAL_STEPS == 0:
            scaled_prior = _PRIOR_COEFFICIENTS * self._moments[0] / (self._gram_matrix[0] @ _PRIOR_COEFFICIENTS)
            self._coefficients = np.linalg.solve(
                self._gram_matrix + np.diag(_PRIOR_WEIGHTS), self._moments + _PRIOR_WEIGHTS * scaled_prior
            )
            self._draft_costs_by_request_count.clear()

    def estimate_draft_costs(self, request_count: int) -> Sequence[float]:
        """Return the relative step duration for each draft length from 0 to `MAX_DRAFT_TOKENS`.

        Element n assumes that each of `request_count` requests has n draft tokens. It is between 1 and n + 1.
        """
        if request_count not in self._draft_costs_by_request_count:
            max_costs = np.arange(1.0, MAX_DRAFT_TOKENS + 2)
            features = [
                self._compute_features(request_count, request_count * draft_length)
                for draft_length in range(MAX_DRAFT_TOKENS + 1)
            ]
            durations = np.maximum.accumulate(np.array(features) @ self._coefficients)
            costs = np.minimum(durations / durations[0], max_costs) if durations[0] > 0 else max_costs
            self._draft_costs_by_request_count[request_count] = costs.tolist()
        return self._draft_costs_by_request_count[request_count]

    def _compute_features(self, request_count: int, draft_token_count: int) -> tuple[float, ...]:
        """Return a step's regressors. The last is the expected fraction of experts read beyond those of one token."""
        inactive_ratio = 1 - self._active_expert_ratio
        extra_expert_ratio = inactive_ratio - inactive_ratio ** (request_count + draft_token_count)
        return 1, request_count, draft_token_count, extra_expert_ratio
