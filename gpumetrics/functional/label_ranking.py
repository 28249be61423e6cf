"""Metrics of the ranking within each row of a matrix: DCG, NDCG and label ranking."""

import math
import numbers

import numpy as np

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.backends.protocol import (
    Array,
    Backend,
    BinaryScores,
    HostArray,
    RankingFields,
    RowGroups,
    to_host,
)
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.columns import (
    ScoreColumn,
    WeightColumn,
    load_optional_weights,
    validate_columns,
)
from gpumetrics.inputs.data_frames import align_column_order
from gpumetrics.inputs.options import validate_count
from gpumetrics.metrics.registry import Ratio
from gpumetrics.public_types import ArrayLike
from gpumetrics.statistics.retrieval import NdcgStatistic, QueryRankings, compute_log_discounts
from gpumetrics.statistics.sorting import flatten_for_micro_average


@retry_on_device_oom
def dcg_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    k: int | None = None,
    log_base: float = 2,
    sample_weight: ArrayLike | None = None,
    ignore_ties: bool = False,
    backend: BackendName | None = None,
) -> float:
    """Compute the mean discounted cumulative gain (DCG) of the ranking within each row.

    Parameters
    ----------
    y_true : array-like of shape (n_rows, n_items)
        The gain of each item.
    y_score : array-like of shape (n_rows, n_items)
        Scores, of which the highest comes first. Tied items get the mean of their discounts.
    k : int, optional
        The number of top ranks that count. By default, all do.
    log_base : float, default 2
        The item at rank i has the discount 1 / log(i + 1) to this base.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    ignore_ties : bool, default False
        Ties always count by their mean, which costs no time here. In scikit-learn, True breaks
        them by position.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The mean over the rows.

    Examples
    --------
    >>> dcg_score([[3, 0, 2]], [[0.9, 0.5, 0.1]])
    4.0
    """
    if not (isinstance(log_base, numbers.Real) and 0 < log_base < math.inf):
        raise InputError(
            "invalid_log_base", "log_base must be a number above 0, not {value!r}.", value=log_base
        )
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        queries, _, weights = _read_graded_relevance(
            selected_backend, y_true, y_score, sample_weight, k
        )
        return _average_over_rows(
            queries.compute_dcg(compute_log_discounts(queries.get_ranks(k))), weights
        ) * math.log2(log_base)


@retry_on_device_oom
def ndcg_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    k: int | None = None,
    sample_weight: ArrayLike | None = None,
    ignore_ties: bool = False,
    backend: BackendName | None = None,
) -> float:
    """Compute the mean normalized DCG: each row's `dcg_score` over that of its ideal ranking.

    A row with no gain counts as 0. For rows in a long table, see ``queries`` in `evaluate`.

    Parameters
    ----------
    y_true : array-like of shape (n_rows, n_items)
        The gain of each item, at least 0.
    y_score, k, sample_weight, ignore_ties, backend
        As in `dcg_score`.

    Returns
    -------
    float
        The mean over the rows, from 0 to 1 (best).

    Examples
    --------
    >>> ndcg_score([[4, 0, 2]], [[0.1, 0.5, 0.9]], k=1)
    0.5
    """
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        queries, gains, weights = _read_graded_relevance(
            selected_backend, y_true, y_score, sample_weight, k
        )
        if gains.value_range.minimum < 0:
            location, value = gains.find_first(gains.to_float64() < 0)
            raise InputError(
                "negative_gain",
                "y_true must hold non-negative gains, but has {value} {location}.",
                value=value,
                location=location,
            )
        return _average_over_rows(NdcgStatistic(k).compute_query_values(queries), weights)


@retry_on_device_oom
def coverage_error(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the mean number of top-ranked labels needed to cover all of a row's true labels.

    Parameters
    ----------
    y_true : array-like of shape (n_rows, n_labels)
        A matrix of 0 and 1.
    y_score : array-like of shape (n_rows, n_labels)
        Scores, of which the highest comes first. Tied labels all get the worst of their ranks.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The mean over the rows. One with no true label counts as 0.

    Examples
    --------
    >>> coverage_error([[1, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.2, 0.7, 0.1]])
    2.0
    """
    with select_backend(backend, y_score, y_true, sample_weight) as selected_backend:
        batch, scored = _read_multilabel_input(selected_backend, y_true, y_score, sample_weight)
        xp = selected_backend.xp

        def compute_coverage(scores: Array, labels: Array) -> Array:
            # The transpose lets NumPy vectorize over rows, and infinities replace a slower mask.
            scores, labels = (
                xp.ascontiguousarray(array.T, np.float64) for array in (scores, labels)
            )
            min_true_score = xp.maximum(scores, (0.5 - labels) * math.inf).min(axis=0)
            return (scores >= min_true_score).sum(axis=0)

        return (
            batch.compute_weighted_sum(
                selected_backend.map_row_blocks(compute_coverage, scored.scores, scored.labels)
            )
            / batch.total_weight
        )


@retry_on_device_oom
def label_ranking_average_precision_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the mean over the rows of the average precision of each row's label ranking.

    Parameters
    ----------
    y_true, y_score, sample_weight, backend
        As in `coverage_error`.

    Returns
    -------
    float
        The mean over the rows, from 0 to 1 (best). One with no true label counts as 1.

    Examples
    --------
    >>> label_ranking_average_precision_score([[1, 0], [1, 0]], [[0.9, 0.5], [0.2, 0.7]])
    0.75
    """
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch, scored = _read_multilabel_input(selected_backend, y_true, y_score, sample_weight)
        sums = selected_backend.build_ranking(
            _flatten_with_row_groups(selected_backend, scored)
        ).compute_sums(RankingFields.PRECISION)
        return _average_over_rows(
            Ratio(sums.precision_sum, sums.positives).compute_quotient(1)[0], batch.weights
        )


@retry_on_device_oom
def label_ranking_loss(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the fraction of a row's (true, false) label pairs that are tied or misordered.

    Parameters
    ----------
    y_true, y_score, sample_weight, backend
        As in `coverage_error`.

    Returns
    -------
    float
        The mean over the rows, from 0 (best) to 1. One with no such pair counts as 0.

    Examples
    --------
    >>> label_ranking_loss([[1, 0, 0]], [[0.5, 0.5, 0.1]])
    0.5
    """
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch, scored = _read_multilabel_input(selected_backend, y_true, y_score, sample_weight)
        ranking = selected_backend.build_ranking(_flatten_with_row_groups(selected_backend, scored))
        positives, negatives, doubled_u_statistic = ranking.compute_sums(RankingFields.U_STATISTIC)[
            :3
        ]
        (tied_pair_count,) = ranking.sum_over_scores(
            lambda xp, scores, counts, other_counts: [counts * other_counts]
        )
        pair_count = positives * negatives
        return _average_over_rows(
            Ratio(
                pair_count - (doubled_u_statistic - tied_pair_count) / 2, pair_count
            ).compute_quotient(0)[0],
            batch.weights,
        )


def _read_multilabel_input(
    backend: Backend, y_true: ArrayLike, y_score: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[Batch, BinaryScores]:
    batch = Batch.from_arguments(backend, y_true, y_score, sample_weight)
    if batch.true_labels.values.ndim == 1:
        raise batch.create_shape_error("each needs a column for each of two labels or more")
    return batch, batch.to_multilabel()


def _flatten_with_row_groups(backend: Backend, scored: BinaryScores) -> BinaryScores:
    """Flatten the matrices into one column, with a group for each original row."""
    row_count = len(scored.scores)
    groups = RowGroups(backend.xp.arange(row_count, dtype=np.uint32), np.ones(row_count, np.int64))
    return flatten_for_micro_average(backend, scored._replace(weights=None, groups=groups))


def _read_graded_relevance(
    backend: Backend,
    y_true: ArrayLike,
    y_score: ArrayLike,
    sample_weight: ArrayLike | None,
    k: int | None,
) -> tuple[QueryRankings, ScoreColumn, WeightColumn | None]:
    """Validate the input of DCG, and return a query for each row, the gains and the weights."""
    if k is not None:
        validate_count("k", k, 1)
    gains = ScoreColumn.from_argument(backend, "y_true", y_true, matrix=True)
    scores = ScoreColumn.from_argument(
        backend, "y_score", align_column_order(y_true, y_score), matrix=True
    )
    validate_columns(gains, scores, weights := load_optional_weights(backend, sample_weight))
    if gains.values.ndim == 1 or gains.values.shape != scores.values.shape:
        raise InputError(
            "gain_shape_mismatch",
            "y_true has shape {true_shape} and y_score has shape {score_shape}, "
            "but each needs a column for each of two items or more.",
            true_shape=tuple(gains.values.shape),
            score_shape=tuple(scores.values.shape),
        )
    has_gain = (gains.values if gains.dtype.kind in "biu" else gains.to_float64()) != 0
    flattened = _flatten_with_row_groups(
        backend, BinaryScores(scores.values, scores.value_range, has_gain, 1)
    )
    return (
        QueryRankings(backend, flattened, gains.with_values(backend, gains.values.reshape(-1))),
        gains,
        weights,
    )


def _average_over_rows(values: HostArray, weights: WeightColumn | None) -> float:
    return float(
        np.average(values, weights=None if weights is None else to_host(weights.to_scaled()))
    )
