"""Each resample and each group must give what `evaluate` gives on those rows alone."""

import numpy as np
import pytest
from scipy import stats

import gpumetrics as gm
from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.cpu import ranking
from tests.backends.test_resamples import draws
from tests.samples import softmax

ROWS = 300
TASKS = ["binary", "binary labels", "multiclass", "multiclass labels", "multilabel"]


def create_problem(task):
    """The truth, two models, and the options that keep a subset of the rows the same task."""
    rng = np.random.default_rng(0)
    if task.startswith("multiclass"):
        y_true = rng.integers(0, 6, ROWS)
        models = [softmax(rng.normal(np.eye(6)[y_true] * skill)) for skill in (1, 0.5)]
        if task.endswith("labels"):
            y_true, models = y_true * 7 + 3, [m.argmax(axis=1) * 7 + 3 for m in models]
        return y_true, dict(zip("ab", models, strict=True)), {"labels": np.unique(y_true)}
    y_true = rng.random((ROWS, 3) if task == "multilabel" else ROWS) < 0.4
    models = [stats.norm.cdf(rng.normal(y_true * skill - 0.5)).round(2) for skill in (2, 1)]
    models = [m > 0.5 for m in models] if task.endswith("labels") else models
    return y_true, dict(zip("ab", models, strict=True)), {}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("clustered", [False, True])
def test_bootstrap_is_evaluate_under_poisson_weights(
    backend, no_rare_event_variance, task, clustered
):
    y_true, models, _ = create_problem(task)
    metrics = [name for name in gm.evaluate(y_true, models["a"]) if name != "calibration_error"]
    clusters = np.arange(ROWS) // 3 if clustered else None
    weights = np.ones(ROWS) if clustered else np.linspace(1, 3, ROWS)
    result = gm.compare(
        y_true,
        models,
        metrics,
        sample_weight=None if clustered else weights,
        clusters=clusters,
        n_resamples=9,
        seed=4,
        baseline="b",
    )
    a, b = (
        np.array(
            [
                list(gm.evaluate(y_true, m, metrics, sample_weight=w, backend="cpu").values())
                for w in weights
                * draws(Resamples.from_seed(4, 9)._replace(clusters=clusters), ROWS)
            ]
        )
        for m in models.values()
    )
    errors = result.metrics["standard_error"][result.metrics["model"] == "a"]
    inflation = errors[0] / a[:, 0].std(ddof=1)
    assert 1 < inflation < 1.02
    np.testing.assert_allclose(errors, inflation * a.std(axis=0, ddof=1), atol=1e-9)
    expected = inflation * (a - b).std(axis=0, ddof=1)
    np.testing.assert_allclose(result.tests["standard_error"], expected, atol=1e-9)
    assert set(result.tests["method"]) == {"bootstrap"}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weighted", [False, True])
def test_each_group_is_evaluate_on_its_rows(backend, task, weighted):
    y_true, models, options = create_problem(task)
    groups = np.array(["x", "y", "z"])[np.arange(ROWS) ** 2 % 5 % 3]
    groups[:9] = "few"
    weights = np.linspace(1, 3, ROWS) if weighted else None
    metrics = list(gm.evaluate(y_true, models["a"]))
    table = gm.compare(y_true, models, metrics, sample_weight=weights, by=groups).metrics
    for group in np.unique(groups):
        rows = groups == group
        weight_option = {"sample_weight": weights[rows]} if weighted else {}
        expected = gm.evaluate(y_true[rows], models["b"][rows], metrics, **options, **weight_option)
        values = table["value"][(table["model"] == "b") & (table["group"] == group)]
        np.testing.assert_allclose(values, list(expected.values()), atol=1e-12)


def test_one_class_group(backend):
    y_true, y_score, groups = [0, 1, 0, 0], [0.2, 0.6, 0.3, 0.4], [0, 0, 1, 1]
    assert gm.grouped_roc_auc_score(y_true, y_score, groups) == 1
    with pytest.warns(gm.UndefinedMetricWarning):
        names, areas = gm.grouped_roc_auc_score(y_true, y_score, groups, average=None)
    np.testing.assert_array_equal([names, areas], [[0, 1], [1, np.nan]])
    with pytest.warns(gm.UndefinedMetricWarning, match="no group has both"):
        assert np.isnan(gm.grouped_roc_auc_score(y_true, y_score, range(4)))

    result = gm.compare(y_true, {"a": y_score}, ["group_roc_auc", "roc_auc"], by=groups)
    assert [r["value"] for r in result.to_dict()["metrics"]] == [1, 1, 1, None]
    assert "roc_auc is undefined in 1 of 2 groups: only one class occurs." in result.notes


@pytest.mark.parametrize(
    "names",
    [
        np.array([-5, 2, 9]),
        np.array([-(2**62), 7, 2**62]),
        np.array([0.0, 1.0, 1e9]),
        np.array(["a", "b", "c"]),
        np.array(["2020-01-01", "2020-01-02", "2031-01-01"], "M8[D]"),
    ],
)
def test_grouped_roc_auc(backend, names):
    y_true, models, _ = create_problem("binary")
    y_score, numbers = models["a"] - 0.5, np.arange(ROWS) ** 2 % 7 % 3
    expected = [gm.roc_auc_score(y_true[numbers == n], y_score[numbers == n]) for n in range(3)]
    score = lambda **options: gm.grouped_roc_auc_score(y_true, y_score, names[numbers], **options)  # noqa: E731
    group_names, areas = score(average=None)
    assert (group_names.tolist(), areas.tolist()) == (names.tolist(), expected)
    assert score(average="macro") == pytest.approx(np.mean(expected))
    assert score() == pytest.approx(np.average(expected, weights=np.bincount(numbers)))


def test_bootstrap_of_group_auc(backend):
    y_true, models, _ = create_problem("binary")
    groups = np.arange(ROWS) % 4
    table = gm.compare(y_true, models, "group_roc_auc", by=groups, n_resamples=9).metrics
    values = [
        gm.grouped_roc_auc_score(y_true, models["a"], groups, sample_weight=weights)
        for weights in draws(Resamples.from_seed(0, 9), ROWS)
    ]
    assert table["standard_error"][0] == pytest.approx(np.std(values, ddof=1), rel=0.01)


def test_undefined_resamples_are_left_out(backend):
    y_true, y_score = np.isin(np.arange(40), [10, 20, 30]), np.arange(40)
    table = gm.compare(y_true, {"a": y_score}, "average_precision", n_resamples=200).metrics
    weights = draws(Resamples.from_seed(0, 200), 40)
    defined = weights[weights[:, y_true].any(axis=1)]
    values = [
        gm.average_precision_score(y_true, y_score, sample_weight=weights) for weights in defined
    ]
    assert len(values) < 200
    assert 1 < table["standard_error"][0] / np.std(values, ddof=1) < 1.5**0.5


def test_one_sort_serves_all_resamples(monkeypatch):
    sorts, sort = [], ranking.sort_keys_with_indices
    monkeypatch.setattr(ranking, "sort_keys_with_indices", lambda *a: sorts.append(1) or sort(*a))
    gm.compare(*create_problem("binary")[:2], ["roc_auc", "ks"], n_resamples=100, backend="cpu")
    assert len(sorts) == 2


@pytest.mark.parametrize(
    ("positives", "options"),
    [
        (1, {"sample_weight": np.ones(ROWS)}),
        (3, {"sample_weight": np.arange(ROWS) > 1}),
        (3, {"clusters": np.arange(ROWS) // 3}),
        (100, {"clusters": np.arange(ROWS) % 4}),
    ],
)
def test_too_few_units_give_no_false_certainty(backend, positives, options):
    y_true, models = np.arange(ROWS) < positives, create_problem("binary")[1]
    result = gm.compare(y_true, models, "roc_auc", n_resamples=20, **options)
    assert np.isnan([*result.metrics["low"], *result.tests["p_value"]]).all()
    assert any("No verdict" in note for note in result.notes)


def test_groups_from_pandas_and_two_columns_of_scores(pd):
    y_true, models, _ = create_problem("binary")
    days = pd.Series(pd.date_range("2020-01-01", periods=ROWS, freq="h"))
    for groups, first in [(days.dt.floor("D"), "2020-01-01"), (days.dt.to_period("M"), "2020-01")]:
        assert gm.compare(y_true, models, "f1", by=groups).metrics["group"][2] == first
    both, groups = np.c_[1 - models["a"], models["a"]], days.dt.date
    assert gm.grouped_roc_auc_score(y_true, both, groups) == gm.grouped_roc_auc_score(
        y_true, models["a"], groups
    )
