"""Reductions over a class axis, and the row buffer, compared with NumPy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumetrics.backends.cuda import tuning
from gpumetrics.backends.dispatch import select_backend
from gpumetrics.backends.protocol import IGNORED_CLASS, INVALID_CLASS, ClassScoreRows, to_host
from tests import samples
from tests.device import needs_emulator
from tests.emulator import record

DTYPES = ["float16", ml_dtypes.bfloat16, "float32", "float64", "int8", "uint16", "int64"]


def copy_with_axis_order(active_backend, array, order):
    """Return `array` on the backend, with its axes stored in `order`."""
    return active_backend.to_backend_array(array.transpose(order).copy()).transpose(
        *np.argsort(order).tolist()
    )


def compute_reference_reductions(scores, true_labels, are_logits, prefer_last_on_tie):
    scores = scores.astype(float).transpose(0, 2, 1).reshape(true_labels.size, -1)
    order = np.argsort(-scores[:, ::-1] if prefer_last_on_tie else -scores, axis=1, kind="stable")
    order = scores.shape[1] - 1 - order if prefer_last_on_tie else order
    top_score, true_labels = scores.max(axis=1), true_labels.ravel()
    terms = np.exp(scores - top_score[:, None]) if are_logits else scores
    return {
        "true_class": true_labels,
        "top_class": scores.argmax(axis=1),
        "classes_ahead": (order == true_labels[:, None]).argmax(axis=1),
        "true_score": scores[np.arange(len(true_labels)), true_labels],
        "top_score": top_score,
        "lowest_score": scores.min(axis=1),
        "score_sum": terms.sum(axis=1),
        "sum_of_squares": (terms**2).sum(axis=1),
    }


@pytest.mark.parametrize("dtype", DTYPES)
def test_row_reductions_match_numpy(backend, monkeypatch, dtype):
    monkeypatch.setattr(tuning, "ROWS_PER_MULTIPROCESSOR", 1)

    @given(
        samples.generators,
        st.tuples(st.integers(1, 9), st.sampled_from([1, 2, 8, 19, 70, 1100]), st.integers(1, 7)),
        st.sampled_from(["logits", "ties", "probabilities", "negative"]),
        st.permutations([0, 1, 2]),
        st.booleans(),
        st.booleans(),
    )
    def check_case(rng, shape, kind, order, are_logits, prefer_last_on_tie):
        source_dtype = "float32" if dtype is ml_dtypes.bfloat16 else dtype
        scores = samples.make_scores(rng, shape, source_dtype, kind).astype(dtype)
        true_labels = rng.integers(0, shape[1], shape[::2], rng.choice(["i2", "i4", "i8"]))
        expected = compute_reference_reductions(scores, true_labels, are_logits, prefer_last_on_tie)
        labels = rng.choice([0, -100, -1, shape[1]], true_labels.shape, p=[0.7, 0.1, 0.1, 0.1])
        true_labels[labels != 0] = labels[labels != 0]
        with select_backend(None) as active_backend:
            arrays = (
                copy_with_axis_order(active_backend, scores, order),
                active_backend.to_backend_array(true_labels),
            )
            rows = ClassScoreRows(*arrays, -100, are_logits, prefer_last_on_tie)
            reductions = active_backend.reduce_rows(rows, with_sums=True)
            for name, values in expected.items():
                sentinel = np.where(
                    labels == -100, IGNORED_CLASS, INVALID_CLASS
                ).ravel() * name.endswith("_class")
                values = np.where(labels.ravel() == 0, values, sentinel)
                actual = to_host(getattr(reductions, name))
                np.testing.assert_allclose(actual, values, rtol=1e-13, atol=1e-11, err_msg=name)

    check_case()


@pytest.mark.parametrize("dtype", DTYPES[:4])
@pytest.mark.parametrize("inner", [1, 2])
def test_non_finite_scores_propagate_unless_row_is_ignored(backend, dtype, inner):
    rows = [[0, np.nan, 1], [0, -np.nan, 1], [0, np.inf, 1], [-np.inf, 0, 0], [np.nan] * 3]
    scores = np.array(rows, dtype)[..., None].repeat(inner, axis=2)
    true_labels = np.uint8([0, 0, 0, 1, 255])[:, None].repeat(inner, axis=1)
    with select_backend(None) as active_backend:
        class_rows = ClassScoreRows(
            active_backend.to_backend_array(scores),
            active_backend.to_backend_array(true_labels),
            255,
            are_logits=True,
        )
        reductions = active_backend.reduce_rows(class_rows, with_sums=True)
        top_score, lowest_score, total = (
            to_host(values)[::inner]
            for values in (reductions.top_score, reductions.lowest_score, reductions.score_sum)
        )
    assert np.isnan([top_score[:2], lowest_score[:2]]).any(axis=0).all()
    assert (top_score[2:].tolist(), lowest_score[2:].tolist()) == ([np.inf, 0, 0], [0, -np.inf, 0])
    assert total[3:].tolist() == [2, 0]  # A logit of -inf has probability 0.


def test_label_comparison_does_not_wrap_around_in_narrow_dtype(backend):
    scores = np.zeros((2, 300, 1), np.float32)
    with select_backend(None) as active_backend:
        for labels, expected in [(np.uint8([156, 3]), 156), (np.int8([-1, 3]), INVALID_CLASS)]:
            rows = ClassScoreRows(
                active_backend.to_backend_array(scores),
                active_backend.to_backend_array(labels[:, None]),
                -100,
            )
            assert to_host(active_backend.reduce_rows(rows).true_class).tolist() == [expected, 3]


def test_row_buffer_retains_copies_of_all_batches(backend):
    rng = np.random.default_rng(0)
    row_count = 30_000
    columns = [
        rng.random(row_count) < 0.5,
        rng.normal(size=(row_count, 3)).astype("f4"),
        rng.random(row_count),
    ]
    with select_backend(None) as active_backend:
        buffer, backend_columns = (
            active_backend.create_row_buffer(),
            list(map(active_backend.to_backend_array, columns)),
        )
        for end in [1, 2, 11, 4107, 25_000, row_count]:
            batch = [
                column[buffer.row_count : end][::-1].copy()[::-1] for column in backend_columns
            ]
            buffer.append(*batch)
            for values in batch:
                values.fill(0)  # Simulates a caller that reuses its arrays.
        for stored, column in zip(buffer.arrays, columns, strict=True):
            np.testing.assert_array_equal(to_host(stored), column)
        with pytest.raises(ValueError, match="does not fit"):
            buffer.append(backend_columns[0][:2], backend_columns[1][:2], backend_columns[2][:3])


@needs_emulator
def test_logit_batch_takes_two_launches_without_synchronizing(cupy):
    logits, true_labels = cupy.zeros((4, 19, 64), np.float32), cupy.zeros((4, 64), np.int64)
    with select_backend("cuda") as active_backend, record() as activity:
        reductions = active_backend.reduce_rows(
            ClassScoreRows(logits, true_labels, 255, True), with_sums=True
        )
        active_backend.create_row_buffer().append(
            reductions.true_class, reductions.top_class, reductions.score_sum
        )
    assert (activity.launches, activity.synchronizations) == (
        ["reduce_rows", "reduce_value_ranges"],
        0,
    )
