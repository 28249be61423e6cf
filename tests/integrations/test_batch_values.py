"""Calling a `Metrics` returns a batch's values under the task of all rows so far."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpumetrics.pytorch import Metrics

pytestmark = pytest.mark.filterwarnings("default", "error:::gpumetrics", "error:::torchmetrics")
THREE_CLASSES = [0, 1, 2], [0, 1, 2]
PROBABILITIES = [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]]

# Each case has a metric, two batches of predictions and labels, and the second batch's value.
CASES = {
    "classes 0 and 1": ("f1", THREE_CLASSES, ([0, 1, 1, 1], [0, 0, 1, 1]), (2 / 3 + 4 / 5) / 2),
    "classes 1 and 2": ("f1", THREE_CLASSES, ([1, 2, 2, 2], [1, 1, 2, 2]), (2 / 3 + 4 / 5) / 2),
    "one class": ("f1", THREE_CLASSES, ([0, 0], [0, 0]), 1),
    "third predicted class": ("accuracy", THREE_CLASSES, ([0, 2, 1, 1], [0, 0, 1, 1]), 0.75),
    "saturated scores": ("brier", ([0.2, 0.9], [0, 1]), ([1.0, 1.0], [0, 1]), 0.5),
    "classes from 1": ("accuracy", (PROBABILITIES, [1, 2, 3]), (PROBABILITIES[:2], [1, 2]), 1),
    "one-hot rows of multilabel": (
        "recall_micro",
        ([[0.9, 0.9, 0.1]], [[1, 1, 0]]),
        ([[0.4, 0.3, 0.3], [0.1, 0.8, 0.1]], [[1, 0, 0], [0, 1, 0]]),
        0.5,
    ),
}


@pytest.mark.parametrize("first_method", ["update", "forward"])
@pytest.mark.parametrize(("name", "first", "second", "expected"), CASES.values(), ids=CASES)
def test_batch_value_uses_task_of_all_rows(name, first, second, expected, first_method):
    metrics = Metrics(name)
    getattr(metrics, first_method)(*map(torch.tensor, first))
    assert metrics(*map(torch.tensor, second))[name].item() == pytest.approx(expected)
    assert metrics.compute_evaluation().rows == len(first[1]) + len(second[1])


def test_reset_discards_task():
    metrics = Metrics("f1")
    metrics(*THREE_CLASSES)
    metrics.reset()
    assert metrics([0, 1, 1, 1], [0, 0, 1, 1])["f1"].item() == pytest.approx(4 / 5)


def test_batch_without_weight_has_nan_value():
    metrics = Metrics("accuracy", ignore_index=-100)
    metrics(*THREE_CLASSES)
    for batch in ([], []), ([0], [-100]), ([0], [1], [0.0]):
        assert math.isnan(metrics(*batch)["accuracy"])
    assert metrics.compute() == {"accuracy": 1}


def test_batch_value_of_query_metric():
    metrics = Metrics("mrr")
    metrics([0.9, 0.1], [1, 0], queries=[0, 0])
    assert metrics([0.9, 0.1], [0, 1], queries=[1, 1]) == {"mrr": 0.5}
    assert metrics.compute() == {"mrr": 0.75}


def test_epoch_with_all_labels_ignored_raises():
    metrics = Metrics("accuracy", from_logits=True, ignore_index=-100)
    metrics.update(torch.eye(3), torch.full((3,), -100))
    with pytest.raises(ValueError, match="ignore_index=-100"):
        metrics.compute()


def test_concurrent_calls_keep_all_rows():
    metrics = Metrics("accuracy")

    def call_and_compute(_):
        return metrics(*map(torch.tensor, THREE_CLASSES)), metrics.compute()

    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(call_and_compute, range(100)))
    assert results == [({"accuracy": 1}, {"accuracy": 1})] * 100
    assert metrics.compute_evaluation().rows == 300


def test_small_sample_of_many_classes_is_multiclass():
    metrics = Metrics("accuracy")
    assert metrics(torch.tensor([0, 2, 1, 1]), torch.tensor([0, 0, 1, 1])) == {"accuracy": 0.75}
    assert metrics.compute() == {"accuracy": 0.75}
    assert metrics(torch.tensor([0, 1]), torch.tensor([0, 1])) == {"accuracy": 1}
    assert metrics.compute_evaluation().task == "multiclass"
