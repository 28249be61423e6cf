"""Arguments that cannot be read raise an error that says what to pass."""

import ml_dtypes
import numpy as np
import pytest
import sklearn.metrics
from sklearn.naive_bayes import GaussianNB

import gpumetrics as gm

Y_TRUE, Y_SCORE = np.array([0, 0, 1, 1]), np.array([0.1, 0.4, 0.6, 0.8])
CALLS = {
    "y_true": lambda value: gm.evaluate(value, Y_SCORE),
    "y_score": lambda value: gm.roc_auc_score(Y_TRUE, value),
    "y_pred": lambda value: gm.f1_score(Y_TRUE, value),
    "sample_weight": lambda value: gm.Evaluator().update(Y_TRUE, Y_SCORE, value),
    "queries": lambda value: gm.Evaluator().update(Y_TRUE, Y_SCORE, queries=value),
    "models": lambda value: gm.compare(Y_TRUE, value),
    "model 'a'": lambda value: gm.compare(Y_TRUE, {"a": value}),
    "by": lambda value: gm.compare(Y_TRUE, Y_SCORE, by=value),
    r"by\['a'\]": lambda value: gm.compare(Y_TRUE, Y_SCORE, by={"a": value}),
    "clusters": lambda value: gm.compare(Y_TRUE, Y_SCORE, clusters=value),
    "folds": lambda value: gm.compare(
        pytest.importorskip("dask.array").from_array(Y_TRUE), Y_SCORE, folds=value
    ),
}
CUSTOM_FUNCTIONS = {
    gm.best_threshold: {},
    gm.break_even_point: {},
    gm.calibration_error: {},
    gm.gains_table: {},
    gm.grouped_roc_auc_score: {"groups": [0, 1, 0, 1]},
    gm.ks_statistic: {},
    gm.metrics_at_thresholds: {},
    gm.specificity_score: {},
}


@pytest.mark.parametrize(("name", "call"), CALLS.items(), ids=CALLS)
def test_error_names_the_argument_and_the_remedy(name, call):
    pl = pytest.importorskip("polars")
    for value, remedy in [
        ("country", r"frame\['country'\]"),
        (pl.LazyFrame({"a": Y_TRUE}), r"\.collect\(\)"),
        (pl.col("a"), r"\.to_series\(\)"),
        (gm.Evaluator(), r"Evaluator.*predictions.*\.compute\(\)"),
        (GaussianNB(), "predict_proba"),
    ]:
        with pytest.raises(ValueError, match=f"^{name} is .*{remedy}"):
            call(value)


def test_list_of_column_names_is_not_taken_for_rows():
    with pytest.raises(ValueError, match=r"by has 2.*frame\[\['country', 'os'\]\]"):
        gm.compare(Y_TRUE, Y_SCORE, by=["country", "os"])


def test_masks_of_unequal_sizes_can_be_streamed_or_padded():
    masks = [np.tri(2, dtype=int), np.tri(3, dtype=int)]
    predictions = [np.zeros_like(mask) for mask in masks]
    for y_true in (masks, [mask.tolist() for mask in masks], np.array(masks, object)):
        with pytest.raises(ValueError, match=r"y_true .*ignore_index.*Evaluator\.update"):
            gm.evaluate(y_true, predictions, "accuracy")
    evaluator = gm.Evaluator("accuracy")
    for mask, prediction in zip(masks, predictions, strict=True):
        evaluator.update(mask[None], prediction[None])
    padded = [np.pad(mask, (0, 3 - len(mask)), constant_values=-1) for mask in masks]
    result = gm.evaluate(padded, np.zeros((2, 3, 3), int), "accuracy", ignore_index=-1)
    assert result["accuracy"] == evaluator.compute()["accuracy"] == 4 / 13


@pytest.mark.parametrize("shape", [(2, 4, 4), (2, 3, 4, 4)], ids=["labels", "class scores"])
def test_predictions_of_another_resolution_must_be_resized(shape):
    with pytest.raises(ValueError, match=r"\(2, 8, 8\).*resize y_score"):
        gm.evaluate(np.zeros((2, 8, 8), int), np.zeros(shape))


@pytest.mark.parametrize("function", CUSTOM_FUNCTIONS, ids=lambda function: function.__name__)
def test_reordered_index_raises_unless_scikit_learn_has_the_function(pd, function):
    y_true, options = pd.Series(Y_TRUE), CUSTOM_FUNCTIONS[function]
    with pytest.raises(ValueError, match=r"y_true and y_.*different orders"):
        function(y_true, y_true[::-1], **options)
    with pytest.raises(ValueError, match=r"sample_weight.*different orders"):
        function(y_true, Y_TRUE, sample_weight=y_true[::-1] + 1, **options)


def test_every_function_that_scikit_learn_lacks_is_listed():
    names = {name for name in gm.__all__ if name.islower() and not hasattr(sklearn.metrics, name)}
    other_names = {"backend_info", "use_backend", "evaluate", "compare"}
    assert names - other_names == {function.__name__ for function in CUSTOM_FUNCTIONS}


def test_reordered_groups_costs_and_queries_raise(pd):
    y_true, reordered = pd.Series(Y_TRUE), pd.Series([1, 2, 1, 2])[::-1]
    with pytest.raises(ValueError, match="y_true and groups"):
        gm.grouped_roc_auc_score(y_true, Y_SCORE, reordered)
    with pytest.raises(ValueError, match="y_true and cost_fn"):
        gm.best_threshold(y_true, Y_SCORE, cost_fp=1, cost_fn=reordered)
    with pytest.raises(ValueError, match="y_true and queries"):
        gm.Evaluator("mrr").update(y_true, Y_SCORE, queries=reordered)


def test_scikit_learn_functions_pair_by_position(pd):
    arguments = pd.Series(Y_TRUE), pd.Series(Y_SCORE)[::-1]
    assert gm.roc_auc_score(*arguments) == sklearn.metrics.roc_auc_score(*arguments) == 0


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int4"])
@pytest.mark.parametrize("defer_checks", [False, True])
def test_narrow_types_must_be_converted(backend, dtype, defer_checks):
    logits = np.array([[2, -1, 0], [-2, 1, 3]]).astype(getattr(ml_dtypes, dtype))
    evaluator = gm.Evaluator("log_loss", from_logits=True, defer_checks=defer_checks)
    with pytest.raises(ValueError, match=f"y_score has dtype {dtype}.*float32"):
        evaluator.update(np.array([0, 1]), logits)


def test_float8_tensor_must_be_converted():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match=r"y_score has dtype .*float8_e4m3fn.*float32"):
        gm.evaluate([0, 1], torch.eye(2).to(torch.float8_e4m3fn))
