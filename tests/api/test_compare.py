import json
import re

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.engine import comparison
from tests.api.executors import in_partitions

rng = np.random.default_rng(0)
Y_TRUE = rng.integers(0, 2, 100)
MODELS = {
    name: 1 / (1 + np.exp(rng.normal(0.5, noise, 100) - Y_TRUE))
    for name, noise in [("fair", 1), ("good", 0.3), ("poor", 9)]
}


def get_ranked_models(result):
    return list(dict.fromkeys(result.metrics["model"].tolist()))


def test_values_match_evaluate(backend, pd):
    options = {"sample_weight": rng.random(100), "threshold": 0.4, "pos_label": 0}
    table = pd.DataFrame(gm.compare(Y_TRUE, MODELS, **options).metrics)
    assert list(table) == [
        "model",
        "group",
        "metric",
        "value",
        "low",
        "high",
        "by",
        "rows",
        "standard_error",
    ]
    assert len(table) == 3 * 7
    for row in table.itertuples():
        expected = gm.evaluate(Y_TRUE, MODELS[row.model], **options)[row.metric]
        assert row.value == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("primary_metric", ["roc_auc", "log_loss"])
def test_best_model_is_ranked_first(backend, primary_metric):
    assert get_ranked_models(gm.compare(Y_TRUE, MODELS, [primary_metric, "recall"])) == [
        "good",
        "fair",
        "poor",
    ]


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_data_frame_columns_are_models(backend, library):
    module = pytest.importorskip(library)
    frame = module.table(MODELS) if library == "pyarrow" else module.DataFrame(MODELS)
    assert get_ranked_models(gm.compare(Y_TRUE, frame)) == ["good", "fair", "poor"]


def test_matrix_columns_are_models(backend):
    assert get_ranked_models(gm.compare(Y_TRUE, np.stack(list(MODELS.values()), axis=1))) == [
        "1",
        "0",
        "2",
    ]


def test_default_metric_is_omitted_only_for_unsupported_models(backend):
    result = gm.compare(Y_TRUE, {"logits": MODELS["good"] * 10 - 5, "fair": MODELS["fair"]})
    assert result.metrics["metric"][result.metrics["model"] == "logits"].tolist() == [
        "roc_auc",
        "average_precision",
    ]
    assert result.notes[0].startswith("'logits': No accuracy, precision, recall, f1: the scores")
    assert re.search(r"logits +0\.\d+( +-){5}\n", str(result))


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({}, "models is empty"),
        ({1: [1, 2], "1": [1, 2]}, "its own name"),
        (
            {"a": [0.2, 0.7], "b": [[2, 0, 0], [0, 2, 0]]},
            "model 'a' is binary, but model 'b' is multiclass",
        ),
        ({"a": [1, np.nan]}, r"model 'a' has a missing value \(NaN\) at row 1"),
        ({"a": [1, 2, 3]}, "y_true has 2 rows, but model 'a' has 3"),
        ([[0.2, 0.8], [0.5, 0.5]], "one model's probabilities.*mapping"),
    ],
)
def test_invalid_models_are_rejected(backend, models, message):
    with pytest.raises(ValueError, match=message):
        gm.compare([0, 1], models)


def test_json_is_strict(backend):
    data = json.loads(json.dumps(gm.compare([1, 1], {"a": [0.2, 0.7]}).to_dict(), allow_nan=False))
    assert list(data) == ["rows", "backend", "metrics", "tests", "notes", "group_tests"]
    null_fields = dict.fromkeys(["group", "value", "low", "high", "by", "standard_error"])
    assert data["metrics"][0] == {"model": "a", "metric": "roc_auc", "rows": 2, **null_fields}


def test_model_names_are_escaped_and_lines_fit_width():
    result = gm.compare(Y_TRUE, {"<b>\x1b[2J\n" + "x" * 30: MODELS["good"]})
    assert "<b>" not in result._repr_html_()
    assert "\x1b" not in str(result)
    assert max(map(len, str(result).splitlines())) <= 80


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "godo"}, "not one of the models. Did you mean 'good'"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"n_resamples": -1}, "n_resamples must be"),
        ({"seed": None}, "seed must be"),
        ({"metrics": "group_roc_auc"}, "needs groups"),
        ({"by": [1, 2]}, "y_true has 100 rows, but by has 2"),
        ({"clusters": [None] * 100}, "clusters has a missing value at row 0"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        gm.compare(Y_TRUE, MODELS, **options)


@pytest.mark.parametrize("order", "CF")
def test_batches_and_threads_do_not_change_the_result(monkeypatch, order):
    monkeypatch.setattr(comparison, "_MIN_WORK_FOR_THREADS", 0)
    y_true = rng.random(20_000) < 0.3
    matrix = np.asarray(rng.random((20_000, 70)) + y_true[:, None] / 9, order=order)
    result = gm.compare(y_true, matrix, "roc_auc", baseline=5)
    areas = dict(zip(result.metrics["model"], result.metrics["value"], strict=True))
    assert areas == {str(i): gm.roc_auc_score(y_true, matrix[:, i]) for i in range(70)}
    assert result.tests["baseline"].tolist() == ["5"] * 69


def test_leaderboard_of_many_models_is_truncated():
    matrix = rng.random((100, 200)) + Y_TRUE[:, None] * np.linspace(0, 0.8, 200)
    result = gm.compare(Y_TRUE, matrix / 2)
    lines = str(result).split("\n\n- ")[0].splitlines()
    assert len(lines) < 200
    assert max(map(len, lines)) <= 80
    assert "(170 more)" in lines
    assert "cannot be told apart" in " ".join(lines[:2])
    assert len(result.to_text().splitlines()) > 400


def test_verdict_counts_outcomes_against_baseline():
    text = " ".join(str(gm.compare(Y_TRUE, MODELS, "roc_auc", baseline="fair")).split())
    assert "Against fair, the tests find 1 better, 1 worse and 0 too close to call." in text


def test_progress_goes_to_standard_error(capsys):
    pytest.importorskip("rich")
    gm.compare(Y_TRUE, MODELS, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "3/3" in err


_LOGITS = np.random.default_rng(1).normal(np.eye(2)[Y_TRUE] * 4)
_PROBABILITIES = np.stack([1 - MODELS["good"], MODELS["good"]], axis=1)


@pytest.mark.parametrize(
    ("matrix", "names", "message"),
    [
        (_PROBABILITIES, None, "probabilities"),
        (_PROBABILITIES, ["a", "b"], "probabilities"),
        (_PROBABILITIES.round().astype(int), None, "probabilities"),
        (np.log(_PROBABILITIES), None, "log-probabilities"),
        (_LOGITS, None, "logits"),
        (_LOGITS, ["logit_0", "logit_1"], "logits"),
        (_LOGITS + MODELS["poor"][:, None] * 99, ["score_no", "score_yes"], "scores"),
    ],
)
@pytest.mark.parametrize("lazy", [False, True], ids=["in memory", "Dask"])
def test_class_columns_are_not_ranked_as_models(backend, pd, matrix, names, message, lazy):
    table = matrix if names is None else pd.DataFrame(matrix, columns=names)
    with pytest.raises(ValueError, match=f"one model's {message}.*mapping"):
        gm.compare(Y_TRUE, in_partitions(table, 20) if lazy else table)
    assert gm.compare(Y_TRUE, {"one": table}, "roc_auc").metrics["value"] > 0.9


def test_anticorrelated_models_are_not_read_as_class_columns(backend, pd):
    assert get_ranked_models(gm.compare([0, 1], [[0, 1], [1, 0]])) == ["0", "1"]
    frame = pd.DataFrame(_LOGITS, columns=["survival", "risk"])
    assert get_ranked_models(gm.compare(Y_TRUE, frame)) == ["risk", "survival"]


@pytest.mark.parametrize("baseline", ["a", "b", None])
@pytest.mark.parametrize("metric", ["accuracy", "recall@threshold=0.9"])
def test_metric_without_predicted_positives_does_not_affect_other_tests(baseline, metric):
    rng = np.random.default_rng(0)
    y_true = rng.random(2000) < 0.4
    a = (0.3 + 0.3 * y_true + rng.normal(0, 0.2, 2000)).clip(0, 1)
    models = {"a": a, "b": (a + rng.normal(-0.02, 0.05, 2000)).clip(0, 0.89)}
    expected, actual = (
        gm.compare(y_true, models, [*other_metrics, metric], baseline=baseline).tests
        for other_metrics in ([], ["precision@threshold=0.9"])
    )
    assert actual["standard_error"][-1] == pytest.approx(expected["standard_error"][-1])
    assert actual["p_value"][-1] == pytest.approx(expected["p_value"][-1])


def test_clusters_do_not_count_towards_the_limit_on_groups(monkeypatch):
    monkeypatch.setattr("gpumetrics.engine.planning.MAX_SUBSET_CLASS_PAIRS", 500)
    labels = np.arange(100)
    result = gm.compare(labels, {"a": labels}, "accuracy", clusters=labels, folds=labels % 5)
    assert result.metrics["value"].tolist() == [1]
    with pytest.raises(ValueError, match="10 groups times 100 classes is more than the limit"):
        gm.compare(labels, {"a": labels}, "accuracy", by=labels % 10)


def test_group_values_may_be_floats(backend):
    doses = [0.5, 0.5, 1.5, 1.5]
    table = gm.compare([0, 1, 0, 1], {"a": [0.1, 0.2, 0.4, 0.3]}, "roc_auc", by=doses).metrics
    assert dict(zip(table["group"], table["value"], strict=True)) == {None: 0.5, 0.5: 1, 1.5: 0}
