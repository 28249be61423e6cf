import numpy as np
import pytest
from scipy import special, stats

import gpumetrics as gm
from gpumetrics.engine import comparison

ROWS = 600
rng = np.random.default_rng(0)
Y_TRUE = rng.random(ROWS) < 0.4
FOLDS, SITES = np.arange(ROWS) % 5, rng.choice(["a", "b"], ROWS)


def simulate_model(skill, y_true=Y_TRUE):
    return special.expit(rng.normal(y_true * skill - 0.5))


def test_runs_add_their_spread_to_that_of_the_rows(backend):
    runs = {
        "a": [simulate_model(skill) for skill in (1, 1.3, 1.6)],
        "b": [simulate_model(1), simulate_model(0.8)],
    }
    result = gm.compare(
        Y_TRUE, {n: gm.Runs(item) for n, item in runs.items()}, "brier", baseline="b"
    )
    losses = [(np.array(item) - Y_TRUE) ** 2 for item in runs.values()]
    gaps = losses[0].mean(axis=0) - losses[1].mean(axis=0)
    counts = np.bincount(Y_TRUE)
    of_rows = (gaps - gaps.mean()) ** 2 @ (counts / (counts - 1))[1 * Y_TRUE] / ROWS**2
    variances = np.array([of_rows, *(item.mean(axis=1).var(ddof=1) / len(item) for item in losses)])
    degrees = variances.sum() ** 2 / (variances**2 / [counts.min() - 1, 2, 1]).sum()
    (test,) = result.to_dict()["tests"]
    assert test["difference"] == pytest.approx(gaps.mean())
    assert test["standard_error"] == pytest.approx(np.sqrt(variances.sum()))
    assert test["p_value"] == pytest.approx(2 * stats.t.sf(abs(test["statistic"]), degrees))


def test_forty_equal_configurations_are_not_told_apart():
    y_true = rng.random(20_000) < 0.3
    runs = [[simulate_model(rng.normal(1.2, 0.1), y_true) for _ in range(5)] for _ in range(40)]
    apart = gm.compare(y_true, np.reshape(runs, (200, -1)).T, "roc_auc", curves=False).tests
    assert (apart["verdict"] == "worse").mean() > 0.2
    together = gm.compare(y_true, dict(enumerate(map(gm.Runs, runs))), "roc_auc", curves=False)
    assert set(together.tests["verdict"]) == {"too close"}


def test_runs_beside_a_fixed_model_in_groups_and_under_the_bootstrap(backend):
    runs = [simulate_model(1), simulate_model(2)]
    models = {
        "fixed": simulate_model(1),
        "runs": gm.Runs(runs),
        "lone": gm.Runs([simulate_model(1)]),
    }
    result = gm.compare(Y_TRUE, models, ["accuracy", "f1"], by=SITES, n_resamples=20)
    assert set(result.tests["method"]) == {"bootstrap"}
    assert not np.isnan([*result.metrics["low"], *result.group_tests["p_value"]]).any()
    rows, table = SITES == "b", result.metrics
    expected = np.mean([gm.f1_score(Y_TRUE[rows], run[rows] >= 0.5) for run in runs])
    assert table["value"][table["model"] == "runs"][-1] == pytest.approx(expected)
    assert "'lone': One run shows no spread" in result.notes[-1]


def test_bad_runs():
    with pytest.raises(TypeError, match="which of its axes"):
        gm.Runs(np.zeros((3, 3)))
    with pytest.raises(ValueError, match="at least one run"):
        gm.Runs([])
    for second, message in [
        (simulate_model(1)[1:], "run 1 of model 'a' has 599"),
        (Y_TRUE * 9.5, "form"),
    ]:
        with pytest.raises(ValueError, match=message):
            gm.compare(Y_TRUE, {"a": gm.Runs([simulate_model(1), second])})


@pytest.mark.parametrize("site", [None, "b"])
def test_folds(backend, site):
    models = {"a": simulate_model(1.5), "b": simulate_model(1)}
    result = gm.compare(Y_TRUE, models, "roc_auc", folds=FOLDS, by=SITES, baseline="b")
    folds = [(fold == FOLDS) & ((site is None) | (site == SITES)) for fold in range(5)]
    a, b = (np.array([gm.roc_auc_score(Y_TRUE[f], m[f]) for f in folds]) for m in models.values())
    output = result.to_dict()
    estimate = next(r for r in output["metrics"] if (r["model"], r["group"]) == ("a", site))
    test = output["tests"][0] if site is None else output["group_tests"][1]
    errors = [np.sqrt((1 / 5 + 1 / 4) * item.var(ddof=1)) for item in (a, a - b)]
    assert (estimate["value"], estimate["standard_error"]) == pytest.approx((a.mean(), errors[0]))
    assert test["method"] == "folds"
    assert test["p_value"] == pytest.approx(2 * stats.t.sf(abs((a - b).mean()) / errors[1], 4))


def test_fold_with_one_class_is_left_out_and_counted(backend):
    folds, scores = np.where(np.arange(ROWS) == 0, 9, FOLDS), simulate_model(1)
    result = gm.compare(Y_TRUE, scores, ["roc_auc", "group_roc_auc"], folds=folds, by=SITES)
    rest = [folds == fold for fold in range(5)]
    expected = [
        np.mean([gm.roc_auc_score(Y_TRUE[f], scores[f]) for f in rest]),
        np.mean([gm.grouped_roc_auc_score(Y_TRUE[f], scores[f], SITES[f]) for f in rest]),
    ]
    assert result.metrics["value"][:2] == pytest.approx(expected)
    assert "roc_auc is undefined in 1 of 6 folds: only one class occurs." in result.notes


def test_folds_of_a_perfect_model_and_of_a_collapsed_one(backend):
    models = {"old": 0.1 + 0.8 * Y_TRUE, "new": np.full(ROWS, 0.3)}
    options = {"folds": FOLDS, "sample_weight": FOLDS > 0, "baseline": "old"}
    result = gm.compare(Y_TRUE, models, ["roc_auc", "f1"], **options)
    assert result.metrics["value"][:2].tolist() == [1, 1]
    assert (result.metrics["low"][:2] > 0.9).all()
    assert set(result.regressions()["metric"]) == {"roc_auc", "f1"}


def test_folds_do_not_average_away_what_noise_adds(backend):
    chances = rng.random(ROWS)
    table = gm.compare(rng.random(ROWS) < chances, chances, "ece", folds=FOLDS).metrics
    assert table["low"] == 0 < table["value"] < table["high"]


def test_clusters_must_lie_within_folds_for_a_verdict(backend):
    models, rows = {"a": simulate_model(2), "b": simulate_model(0)}, np.arange(ROWS)
    nested, leaking = (
        gm.compare(Y_TRUE, models, "roc_auc", folds=FOLDS, clusters=rows % n) for n in (20, 21)
    )
    assert [item.tests["verdict"].item() for item in (nested, leaking)] == ["worse", None]
    assert "lies in several folds" in leaking.notes[0]


def test_bad_folds():
    with pytest.raises(ValueError, match="at least two different"):
        gm.compare(Y_TRUE, simulate_model(1), folds=FOLDS * 0)
    with pytest.raises(ValueError, match="leave n_resamples out"):
        gm.compare(Y_TRUE, simulate_model(1), folds=FOLDS, n_resamples=9)


def test_very_many_models_are_tested_against_the_leader_as_one_of_all_pairs(backend, monkeypatch):
    matrix = np.transpose([simulate_model(skill) for skill in (0.2, 1, 2, 1.5, 0.5)])
    pairs = gm.compare(Y_TRUE, matrix, "roc_auc").tests
    monkeypatch.setattr(comparison, "MAX_MODELS_FOR_ALL_PAIRS", 4)
    result = gm.compare(Y_TRUE, matrix, "roc_auc")
    assert result.tests["baseline"].tolist() == ["2"] * 4
    np.testing.assert_allclose(result.tests["p_value"], pairs["p_value"][:4], rtol=1e-9)
    factors = np.sort(result.tests["p_adjusted"] / result.tests["p_value"])
    assert factors == pytest.approx([7, 8, 9, 10])
    assert "against the leader" in result.notes[-1]
