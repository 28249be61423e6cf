"""Labels with any number of axes, and an ignored label, match the flattened valid rows."""

import numpy as np
import pytest

import gpumetrics as gm
from tests.samples import softmax

rng = np.random.default_rng(1)
Y = rng.integers(0, 4, (3, 5, 6))
LOGITS = rng.normal(size=(*Y.shape, 4)) + np.eye(4)[Y]
PADDED = np.where(rng.random(Y.shape) < 0.2, 255, Y).astype(np.uint8)
VALID_MASK = PADDED != 255
PROBABILITIES = softmax(LOGITS.reshape(-1, 4)).reshape(LOGITS.shape)


def assert_same_result(result, expected):
    assert dict(result) == pytest.approx(dict(expected), abs=1e-9, nan_ok=True)
    assert (result.rows, result.task) == (expected.rows, expected.task)


@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("metrics", [None, ["iou", "log_loss"]], ids=["default", "row reductions"])
@pytest.mark.parametrize("from_logits", [False, True])
def test_class_axis_is_inferred_in_any_position(backend, axis, metrics, from_logits):
    scores = np.where(VALID_MASK[..., None], LOGITS if from_logits else PROBABILITIES, np.nan)
    scores = np.moveaxis(scores, -1, axis).copy()
    result = gm.evaluate(PADDED, scores, metrics, from_logits=from_logits, ignore_index=255)
    assert_same_result(result, gm.evaluate(Y[VALID_MASK], PROBABILITIES[VALID_MASK], metrics))


@pytest.mark.parametrize("shape", [(3, 30), (3, 5, 6), (3, 1, 5, 6)])
def test_predicted_labels_have_the_shape_of_the_labels(backend, shape):
    predicted = LOGITS.argmax(axis=-1)
    result = gm.evaluate(PADDED.reshape(shape), predicted.reshape(shape), ignore_index=255)
    assert_same_result(result, gm.evaluate(Y[VALID_MASK], predicted[VALID_MASK]))


def test_binary_mask_matches_flattened_input(backend):
    assert_same_result(
        gm.evaluate(Y == 1, PROBABILITIES[..., 1]),
        gm.evaluate(Y.ravel() == 1, PROBABILITIES[..., 1].ravel()),
    )


def test_ignored_rows_are_not_counted(backend):
    result = gm.evaluate([0, 1, 2, -100, -100, 1], [0, 1, 2, 0, 1, 1], ignore_index=-100)
    assert (result["accuracy"], result.rows) == (1, 4)
    with pytest.raises(ValueError, match="Every label"):
        gm.evaluate([-100, -100], [0, 1], ignore_index=-100)


def test_ambiguous_shapes_require_class_axis():
    y, logits = Y[:, 0, :4], LOGITS[:, 0, :4]
    with pytest.raises(ValueError, match="class_axis"):
        gm.evaluate(y, logits, from_logits=True)
    with pytest.raises(ValueError, match="does not fit class_axis=0"):
        gm.evaluate(y, logits, from_logits=True, class_axis=0)
    result = gm.evaluate(y, logits.swapaxes(1, 2), from_logits=True, class_axis=1)
    assert_same_result(result, gm.evaluate(y.ravel(), logits.reshape(-1, 4), from_logits=True))


@pytest.mark.parametrize("defer_checks", [False, True])
def test_first_batch_determines_class_axis_of_square_batch(backend, defer_checks):
    evaluator = gm.Evaluator("accuracy", from_logits=True, defer_checks=defer_checks)
    evaluator.update(Y[:, 0], LOGITS[:, 0])
    evaluator.update(Y[:, 1, :4], LOGITS[:, 1, :4])
    is_correct = (LOGITS.argmax(axis=-1) == Y).reshape(3, -1)[:, :10]
    assert evaluator.compute()["accuracy"] == pytest.approx(is_correct.mean())


@pytest.mark.parametrize("from_logits", [False, True])
def test_multilabel_task_ignores_individual_elements(backend, from_logits):
    valid_mask = rng.random((90, 4)) < 0.7
    y = np.where(valid_mask, np.eye(4)[Y.ravel()], -1).astype(int)
    scores = np.where(valid_mask, (LOGITS if from_logits else PROBABILITIES).reshape(90, 4), np.nan)
    metrics = ["roc_auc", "f1", "log_loss"]
    options = {"from_logits": from_logits}
    result = gm.evaluate(y, scores, metrics, task="multilabel", ignore_index=-1, **options)
    for label, rows in enumerate(valid_mask.T):
        expected = gm.evaluate(y[rows, label], scores[rows, label], metrics, **options)
        assert {m: result.per_class[m][label] for m in metrics} == pytest.approx(dict(expected))


def test_weights_groups_and_clusters_broadcast_to_pixels(backend):
    per_image = {"by": np.array(["a", "b", "a"]), "sample_weight": np.array([1.0, 2, 3])}
    per_image["clusters"] = np.arange(15).reshape(3, 5)
    per_pixel = {
        name: np.broadcast_to(array.reshape(3, -1, 1), Y.shape)[VALID_MASK]
        for name, array in per_image.items()
    }
    result = gm.compare(PADDED, {"a": PROBABILITIES}, "iou", ignore_index=255, **per_image).metrics
    expected = gm.compare(
        Y[VALID_MASK], {"a": PROBABILITIES[VALID_MASK]}, "iou", **per_pixel
    ).metrics
    for column in "value", "low", "rows":
        np.testing.assert_allclose(result[column], expected[column])


def test_one_hot_masks_require_class_axis(backend):
    masks, logits = (np.moveaxis(array, -1, 1) for array in (np.eye(4)[Y], LOGITS))
    with pytest.raises(ValueError, match="class_axis=1"):
        gm.evaluate(masks, logits, from_logits=True)
    result = gm.evaluate(masks, logits, task="multiclass", from_logits=True, class_axis=1)
    assert_same_result(result, gm.evaluate(Y, PROBABILITIES))


def test_singleton_axis_identifies_class_axis():
    y, logits = Y[:, :4], np.moveaxis(LOGITS[:, :4], -1, 1)
    result = gm.evaluate(y[:, None], logits, sample_weight=np.ones((3, 1, 4, 6)), from_logits=True)
    assert_same_result(result, gm.evaluate(y, logits, from_logits=True, class_axis=1))
    assert_same_result(
        gm.evaluate(y[:, None] == 1, logits[:, 1]), gm.evaluate(y == 1, logits[:, 1])
    )


def test_small_token_batch_keeps_format_of_earlier_batches():
    evaluator = gm.Evaluator("accuracy")
    evaluator.update([[0, 1, 2], [3, 4, 0]], [[0, 1, 2], [3, 4, 0]])
    evaluator.update([[0, 1], [1, 0]], [[0, 3], [1, 1]])
    assert evaluator.compute()["accuracy"] == 0.8
    assert gm.evaluate([[0, 1], [1, 1]], [[0.1, 0.8], [0.7, 0.2]], task="binary").rows == 4


def test_mean_iou_counts_a_class_that_is_only_predicted():
    assert gm.evaluate([0, 0, 1, 1], [0, 2, 1, 1], "iou", labels=[0, 1, 2, 3])["iou"] == 0.5


def test_ignored_elements_keep_threshold_in_bfloat16(backend):
    y_score = np.full((2, 2), 0.7, pytest.importorskip("ml_dtypes").bfloat16)
    result = gm.evaluate([[1, 1], [1, -100]], y_score, "recall", 0.7, ignore_index=-100)
    assert result["recall"] == 1


def test_large_one_hot_masks_are_detected_in_float16():
    y_true = np.zeros((2, 3, 256, 256), np.float16)
    y_true[:, 0] = 1
    with pytest.raises(ValueError, match="class_axis=1"):
        gm.evaluate(y_true, y_true)
