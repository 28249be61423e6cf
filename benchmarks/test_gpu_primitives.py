"""Primitives of the CUDA backend that are timed alone, since no public call is only that work."""

import numpy as np
import pytest

import gpumetrics as gm
from benchmarks import data, peers
from benchmarks.test_gpu import ROWS, cupy, synchronize_after
from gpumetrics.backends.dispatch import select_backend
from gpumetrics.backends.protocol import (
    BinaryScores,
    ClassScoreRows,
    CountRatio,
    LossRequest,
    RankingFields,
    RankSum,
    RowGroups,
    RowSum,
    SamplingUnits,
    ThresholdQuery,
)
from gpumetrics.backends.value_range import to_ordered_bits
from gpumetrics.inference.covariance import compute_gram_matrix
from gpumetrics.inputs.conversion import to_array

torch = pytest.importorskip("torch")


@pytest.fixture
def backend():
    with select_backend("cuda") as cuda_backend:
        yield cuda_backend


def build_binary_scores(backend, y_true, y_score, groups=None):
    return BinaryScores(
        y_score[:, None], *backend.compute_value_ranges(y_score), y_true[:, None], 1, groups=groups
    )


@pytest.mark.parametrize("contender", ["gpumetrics", "PyTorch"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((8 * 2048, 128_000, 1), "bfloat16"),
        ((4, 19, 512 * 512), "float32"),
        ((256, 1000, 1), "float32"),
    ],
)
def test_logits(race, shape, dtype, contender):
    """Each row's top class and log loss. Ours also ranks its true class, and checks its scores."""
    torch.manual_seed(0)
    logits = torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")
    truth = torch.randint(shape[1], shape[::2], device="cuda")

    def ours():
        with select_backend(None, logits) as backend:
            arrays = (to_array(tensor, "", backend) for tensor in (logits, truth))
            backend.reduce_rows(ClassScoreRows(*arrays, -100, are_logits=True), with_sums=True)

    def theirs():
        peer_arguments = logits.squeeze(2), truth.squeeze(1)
        (
            peer_arguments[0].argmax(1),
            torch.nn.functional.cross_entropy(*peer_arguments, reduction="none"),
        )

    call = ours if contender == "gpumetrics" else theirs
    race(f"GPU row scan of {shape} {dtype} logits", contender, synchronize_after(call))


@pytest.mark.parametrize("contender", ["gpumetrics", "torchmetrics"])
def test_row_buffer(race, contender):
    y_true, y_score, _ = data.generate_binary(10**7, xp=cupy)
    batches = list(zip(*(t.split(4096) for t in peers.to_tensors(y_true, y_score)), strict=True))

    def ours():
        buffer = None
        for batch in batches:
            with select_backend(None, *batch) as backend:
                buffer = buffer or backend.create_row_buffer()
                buffer.append(*(to_array(tensor, "", backend) for tensor in batch))
        return gm.roc_auc_score(*buffer.arrays)

    call = ours if contender == "gpumetrics" else peers.STREAMING[contender](y_true, y_score, 4096)
    race("GPU row buffer and ROC AUC, 10M in batches of 4,096", contender, synchronize_after(call))


def test_influences(race, backend):
    """Seven metrics of 100 models, summed over 2^20 buckets of rows, and their covariances."""
    y_true, matrix = data.generate_models(10**7, 100, cupy)
    by_model, threshold = backend.transpose(matrix), to_ordered_bits(0.5, matrix.dtype)
    units = SamplingUnits(
        2**20, cupy.random.default_rng(0).integers(0, 2**20, len(y_true), np.uint32)
    )
    # As for ROC AUC and average precision, four metrics of decisions, and log loss.
    of_ranks, of_rows = np.zeros((2, 1, 1, 2, len(RankSum))), np.zeros((5, 1, 1, 2, len(RowSum)))
    of_ranks[0, ..., :2] = of_ranks[1, ..., ::2] = of_rows[:4, ..., :2] = of_rows[4, ..., :3:2] = 1

    def of_model(y_score):
        rows = build_binary_scores(backend, y_true, y_score)
        ranking = backend.build_ranking(rows, return_indices=True)
        ranking.compute_sums(RankingFields.PRECISION)
        backend.count_binary_confusion(rows, threshold)
        backend.sum_losses(rows, LossRequest(1e-15))
        by_row = backend.compute_row_influences(rows, threshold, 1e-15, of_rows, units)
        return [*ranking.compute_influences(of_ranks, units), *by_row]

    def call():
        for vectors in zip(*map(of_model, by_model), strict=True):
            compute_gram_matrix(backend, vectors, lambda block, _: block)

    race(
        "GPU sums, influences and covariances, 100 models x 10M rows",
        "gpumetrics",
        synchronize_after(call),
    )


def test_operating_points(race, backend):
    y_true, y_score, _ = data.generate_binary(ROWS, xp=cupy)

    def call():
        ranking = backend.build_ranking(build_binary_scores(backend, y_true, y_score))
        negatives = ranking.compute_sums(RankingFields.PRECISION).negatives
        limits = (-1e-4, -1e-3, -0.01, -0.1, -0.5)
        ranking.find_operating_points(
            [
                ThresholdQuery(
                    CountRatio(numerator_tp=1),
                    CountRatio(numerator_fp=-1, denominator_constant=negatives),
                    f,
                )
                for f in limits
            ]
        )

    race("GPU ROC AUC, average precision and five operating points, 100M", "gpumetrics", call)


def test_discounted_gains(race, backend):
    y_true, y_score, grades = data.generate_binary(4 * 10**6, xp=cupy)
    queries = cupy.random.default_rng(0).integers(0, 100_000, len(y_true), np.uint32)
    groups, discounts = RowGroups(queries, cupy.bincount(queries).get()), 1 / np.log2(range(2, 12))

    def call():
        ranking = backend.build_ranking(
            build_binary_scores(backend, y_true, y_score, groups), return_indices=True
        )
        ranking.compute_dcg(discounts, grades)

    race("GPU DCG@10, 4M rows in 100,000 queries", "gpumetrics", call)
