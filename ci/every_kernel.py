"""Launches every kernel on small input with partial tiles, to run under compute-sanitizer."""

import itertools

import cupy
import ml_dtypes
import numpy as np

import gpumetrics as gm
from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.dispatch import select_backend
from gpumetrics.backends.protocol import (
    Backend,
    ClassScoreRows,
    CountRatio,
    LossRequest,
    RankingFields,
    RankSum,
    RowSum,
    SamplingUnits,
    ThresholdQuery,
)
from tests.backends.cases import Case

ROW_COUNT = 9001
rng = np.random.default_rng(0)


def run_score_primitives(backend: Backend, case: Case) -> None:
    binary_scores = case.on(backend)
    ranking = backend.build_ranking(binary_scores, return_indices=True)
    ranking.compute_sums(RankingFields.U_STATISTIC)
    ranking.compute_sums(RankingFields.ALL, curve_steps=64)
    ranking.compute_resampled_sums(RankingFields.ALL, Resamples.from_seed(0, 3))
    ranking.find_operating_points([ThresholdQuery(CountRatio(numerator_tp=1, numerator_fp=-1))] * 2)
    ranking.compute_partial_areas(0.3)
    if case.weights is None:
        ranking.compute_placements()
        ranking.compute_dcg(np.ones(10), cupy.ones(ROW_COUNT))
    backend.build_ranking(binary_scores._replace(scores=binary_scores.scores[:, :1])).compute_sums(
        RankingFields.U_STATISTIC
    )
    backend.compute_inclusive_sum(ranking.compute_score_counts().positives)
    backend.to_float64(binary_scores.scores[:, 0])
    backend.count_binary_confusion(binary_scores, 0)
    backend.sum_losses(binary_scores, LossRequest(1e-7, True, 10))
    backend.sum_losses(
        binary_scores._replace(groups=None), LossRequest(1e-7, True, 10), Resamples.from_seed(0, 3)
    )
    shape = (2, 2, binary_scores.group_count, 2)
    ranking.sum_over_scores(lambda xp, scores, positives, negatives: [scores * positives])
    backend.sum_squares(
        [cupy.ones(ROW_COUNT, np.float32)],
        [cupy.zeros(ROW_COUNT, np.float32)],
        binary_scores.groups,
    )
    for units in (
        SamplingUnits(ROW_COUNT),
        SamplingUnits(5, cupy.arange(ROW_COUNT, dtype=np.uint32) % 5),
    ):
        ranking.compute_influences(np.ones((*shape, len(RankSum))), units, np.ones(shape[1:]))
        backend.compute_row_influences(
            binary_scores, 0, 1e-7, np.ones((*shape, len(RowSum))), units
        )


def main() -> None:
    # The pool rounds allocations up and reuses them, which would hide an access out of bounds.
    cupy.cuda.set_allocator(None)
    score_kinds = [
        ("float16", "ties", 1),
        ("float32", "logits", 9),
        ("float64", "probabilities", 3000),
    ]
    with select_backend("cuda") as backend:
        for (dtype, shape, group_count), weights in itertools.product(
            score_kinds, [None, "uniform"]
        ):
            run_score_primitives(
                backend, Case(rng, ROW_COUNT, 2, dtype, shape, "one_vs_rest", group_count, weights)
            )
        for shape in [(33, 1001, 1), (3, 19, 77)]:
            scores = backend.to_backend_array(rng.normal(size=shape).astype(ml_dtypes.bfloat16))
            true_labels = backend.to_backend_array(rng.integers(-1, shape[1], shape[::2]))
            reductions = backend.reduce_rows(
                ClassScoreRows(scores, true_labels, -1, True), with_sums=True
            )
            backend.create_row_buffer().append(reductions.top_class, reductions.score_sum)
    for class_count, weights in itertools.product([3, 120, 4000], [None, rng.random(ROW_COUNT)]):
        y_true, y_pred = rng.integers(0, class_count, (2, ROW_COUNT), np.int16)
        gm.confusion_matrix(y_true, y_pred, sample_weight=weights, backend="cuda")


if __name__ == "__main__":
    main()
