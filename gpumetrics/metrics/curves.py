"""The downsampled curves that results store, and the plot data that is derived from them."""

import numpy as np

from gpumetrics.backends.protocol import HostArray, LossTotals, RankingSums
from gpumetrics.inputs.task_batch import to_probabilities
from gpumetrics.inputs.task_inference import Task
from gpumetrics.metrics.registry import Ratio


@np.errstate(over="ignore")  # No threshold lies past the largest float.
def build_ranking_curves(ranking_sums: RankingSums, task: Task) -> dict[str, HostArray]:
    """Return the downsampled ROC and precision-recall curves of each column with both classes."""
    totals = np.stack(
        [ranking_sums.positives.ravel(), ranking_sums.negatives.ravel()], axis=1
    ).astype(float)
    steps = ranking_sums.curve_samples.reshape(len(totals), -1, 5)
    scores = to_probabilities(task, np, steps[..., 4])
    # A tie yields two points: one at the next float above its score, and one at its score.
    points = np.zeros((len(totals), 2 * steps.shape[1] + 2, 3))
    points[:, 1:-1:2], points[:, 2:-1:2] = steps[..., :3], steps[..., 2:]
    points[:, 1:-1:2, 2], points[:, 2:-1:2, 2] = np.nextafter(scores, np.inf), scores
    points[:, 0, 2], points[:, -1, :2], points[:, -1, 2] = np.inf, totals, -np.inf
    # Drop empty steps and duplicate points, which do not increase the cumulative count.
    cumulative_counts = np.maximum.accumulate(points[..., 0] + points[..., 1], axis=1)
    is_new = np.diff(cumulative_counts, axis=1, prepend=-1) > 1e-12 * cumulative_counts
    column, point_indices = (is_new & (totals > 0).all(axis=1, keepdims=True)).nonzero()
    tp, fp, thresholds = points[column, point_indices].T
    tpr, fpr = np.clip([tp, fp] / totals[column].T, 0, 1)
    curves = {
        "column": column,
        "fpr": fpr,
        "tpr": tpr,
        "precision": Ratio(tp, tp + fp).compute_quotient(1),
    }
    return curves | {"threshold": thresholds}


def build_calibration_curves(losses: LossTotals) -> dict[str, HostArray]:
    """Return one point for each non-empty bin of each column."""
    weighted_counts = (losses.bin_positives + losses.bin_negatives)[:, 0]
    column, bin_indices = weighted_counts.nonzero()
    bin_counts = weighted_counts[column, bin_indices]
    return {
        "column": column,
        "probability": losses.bin_probability[column, 0, bin_indices] / bin_counts,
        "frequency": losses.bin_positives[column, 0, bin_indices] / bin_counts,
        "share": bin_counts / weighted_counts.sum(axis=1)[column],
    }


def build_quantile_calibration(
    curve: dict[str, HostArray], bin_count: int = 10, *, by_positives: bool = False
) -> dict[str, HostArray]:
    """Bin one class's downsampled curve by quantiles of all rows, or of the positives.

    The frequencies are exact. The mean score between two points is approximated by their midpoint.
    """
    prevalence = curve["precision"][-1]
    hits = np.diff(curve["tpr"]) * prevalence
    weighted_counts = hits + np.diff(curve["fpr"]) * (1 - prevalence)
    endpoints, is_gap = _find_score_intervals(curve["threshold"])
    scores = np.where(is_gap, (endpoints[:-1] + endpoints[1:]) / 2, endpoints[1:])
    fractions = hits / prevalence if by_positives else weighted_counts
    bin_indices = (
        ((1 - fractions.cumsum() + fractions / 2) * bin_count)
        .astype(np.intp)
        .clip(0, bin_count - 1)
    )
    sums = np.array(
        [
            np.bincount(bin_indices, summands)
            for summands in (weighted_counts, hits, weighted_counts * scores)
        ]
    )
    bin_fractions, positives, probability = sums[:, sums[0] > 0]
    return {
        "probability": probability / bin_fractions,
        "frequency": positives / bin_fractions,
        "share": bin_fractions,
    }


def interpolate_net_benefits(curve: dict[str, HostArray], risks: HostArray) -> HostArray:
    """Return the net benefit at the thresholds `risks`, from one class's downsampled curve.

    The scores between two points are assumed to be uniformly distributed.
    """
    endpoints, is_gap = _find_score_intervals(curve["threshold"])
    interval_indices = ((-curve["threshold"]).searchsorted(-risks, "right") - 1).clip(
        0, len(is_gap) - 1
    )
    above, below = endpoints[interval_indices], endpoints[interval_indices + 1]
    fractions = (
        is_gap[interval_indices] * Ratio(above - risks, above - below).compute_quotient(0)
    ).clip(0, 1)
    fractions[risks <= below] = 1
    tpr, fpr = (
        rates[interval_indices] + fractions * np.diff(rates)[interval_indices]
        for rates in (curve["tpr"], curve["fpr"])
    )
    prevalence = curve["precision"][-1]
    return np.asarray(prevalence * tpr - (1 - prevalence) * fpr * risks / (1 - risks))


def _find_score_intervals(thresholds: HostArray) -> tuple[HostArray, HostArray]:
    """Return the score of each point, and whether the interval after it is a gap and not a tie."""
    endpoints = thresholds.clip(*np.sort(thresholds[np.isfinite(thresholds)])[[0, -1]])
    # A gap ends at the next float above the next tie, or at the last point.
    ends_above_tie = thresholds[1:-1] == np.nextafter(thresholds[2:], np.inf)
    return endpoints, np.append(ends_above_tie, np.isinf(thresholds[-1]))
