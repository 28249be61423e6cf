"""Labels with several axes are clustered by the first, unless `clusters` says otherwise."""

import numpy as np
import pytest

import gpumetrics as gm

rng = np.random.default_rng(0)
IMAGE_COUNT = 12


def create_masks(shape):
    """Return labels and two models whose accuracy varies from image to image."""
    y_true = rng.integers(0, 3, shape)
    accuracies = rng.uniform(0.5, 0.95, (2, IMAGE_COUNT, *[1] * (len(shape) - 1)))
    predictions = np.where(rng.random((2, *shape)) < accuracies, y_true, (y_true + 1) % 3)
    return y_true, dict(zip("ab", predictions, strict=True))


@pytest.mark.parametrize("shape", [(IMAGE_COUNT, 8, 10), (IMAGE_COUNT, 80)])
@pytest.mark.parametrize("form", ["labels", "logits"])
def test_first_axis_is_the_default_cluster(backend, shape, form):
    y_true, models = create_masks(shape)
    flat_models = {name: labels.ravel() for name, labels in models.items()}
    if form == "logits":
        models = {name: 3 * np.eye(3)[labels] - 1.5 for name, labels in models.items()}
    image_indices = np.arange(IMAGE_COUNT).repeat(80)
    for clusters, flat_clusters in (None, image_indices), (False, None):
        result = gm.compare(y_true, models, "iou", clusters=clusters, from_logits=form == "logits")
        expected = gm.compare(y_true.ravel(), flat_models, "iou", clusters=flat_clusters)
        assert result.tests["p_value"] == pytest.approx(expected.tests["p_value"], rel=1e-5)
        assert any("clusters=False" in note for note in result.notes) == (clusters is None)


def test_single_image_has_no_test_until_its_pixels_are_declared_independent():
    y_true, models = create_masks((IMAGE_COUNT, 8, 10))
    y_true, models = y_true[:1], {name: labels[:1] for name, labels in models.items()}
    assert gm.compare(y_true, models, "accuracy").tests["verdict"].tolist() == [None]
    assert gm.compare(y_true, models, "accuracy", clusters=False).tests["method"] == "mcnemar"


def test_multilabel_rows_stay_independent():
    result = gm.compare(rng.random((50, 3)) < 0.5, {"a": rng.random((50, 3))}, "f1")
    assert result.facts["Clusters"].startswith("none")
