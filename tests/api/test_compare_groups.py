"""Slicings, the tests within groups, and the release gate."""

import re
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats

import gpumetrics as gm
from gpumetrics.inference.distributions import adjust_holm

ROWS = 3000
rng = np.random.default_rng(0)
Y_TRUE = rng.random(ROWS) < 0.4
COUNTRY, DEVICE = rng.choice(["DE", "JP", "US"], ROWS), rng.choice(["iOS", "web"], ROWS)
MODELS = {
    name: special.expit(rng.normal(Y_TRUE * separation - 0.6))
    for name, separation in [
        ("prod", 1.2),
        ("new", np.where(COUNTRY == "JP", 0.4, 2.4)),
        ("same", 1.2),
    ]
}
METRICS = ["roc_auc", "ap", "accuracy", "recall", "log_loss", "ks", "ece"]


def filter_rows(table, **column_values):
    mask = np.all([table[name] == value for name, value in column_values.items()], axis=0)
    return {name: column[mask] for name, column in table.items()}


@pytest.mark.parametrize(
    "options",
    [{}, {"sample_weight": rng.random(ROWS)}, {"clusters": rng.integers(0, 40, ROWS)}],
    ids=["unweighted", "weights", "clusters"],
)
def test_group_results_match_comparison_of_its_rows(backend, options):
    result = gm.compare(Y_TRUE, MODELS, METRICS, by=COUNTRY, baseline="prod", **options)
    mask = COUNTRY == "JP"
    models, options = ({k: v[mask] for k, v in arrays.items()} for arrays in (MODELS, options))
    subset_result = gm.compare(Y_TRUE[mask], models, METRICS, baseline="prod", **options)
    for grouped_table, subset_table, columns in [
        (result.metrics, subset_result.metrics, ["value", "low", "high", "rows", "standard_error"]),
        (
            result.group_tests,
            subset_result.tests,
            ["difference", "low", "high", "statistic", "p_value"],
        ),
    ]:
        actual, expected = (
            filter_rows(grouped_table, model="new", group="JP"),
            filter_rows(subset_table, model="new"),
        )
        for column in columns:
            np.testing.assert_allclose(actual[column], expected[column], rtol=1e-8)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_by_accepts_several_slicings_and_multiple_columns(backend, library):
    module = pytest.importorskip(library)
    columns = {"country": COUNTRY, "device": DEVICE}
    frame = module.table(columns) if library == "pyarrow" else module.DataFrame(columns)
    result = gm.compare(Y_TRUE, MODELS, by={"market": frame["country"], "both": frame})
    table = filter_rows(result.metrics, model="new", metric="roc_auc")
    assert table["by"].tolist() == [None, *["market"] * 3, *["both"] * 6]
    assert table["group"][4:7].tolist() == ["DE / iOS", "DE / web", "JP / iOS"]
    mask = (COUNTRY == "JP") & (DEVICE == "iOS")
    assert table["rows"][[0, 6]].tolist() == [ROWS, mask.sum()]
    assert table["value"][6] == gm.roc_auc_score(Y_TRUE[mask], MODELS["new"][mask])
    assert "group_roc_auc" not in result.titles

    tests = filter_rows(result.group_tests, metric="roc_auc")
    assert (len(tests["model"]), set(tests["baseline"])) == (2 * 9, {"new"})
    np.testing.assert_array_equal(tests["p_adjusted"], adjust_holm(tests["p_value"]))
    assert set(gm.compare(Y_TRUE, MODELS, "f1", by=frame).group_tests["by"]) == {"country / device"}


def test_multi_column_group_names_are_unambiguous(pd):
    frame = pd.DataFrame({"a": ["x / y", "x"] * 4, "b": ["z", "y / z"] * 4})
    names = gm.compare([0, 0, 1, 1] * 2, np.arange(8), "auc", by=frame).metrics["group"][1:]
    assert names.tolist() == ['x / "y / z"', '"x / y" / z']


def test_group_regression_is_reported_despite_overall_improvement(backend):
    result = gm.compare(Y_TRUE, MODELS, ["roc_auc", "log_loss"], by=COUNTRY, baseline="prod")
    assert filter_rows(result.tests, model="new")["verdict"].tolist() == ["better"] * 2
    regressions = result.regressions()
    assert list(regressions) == list(result.group_tests)
    keys = set(zip(*(regressions[n] for n in ("model", "group", "metric", "verdict")), strict=True))
    assert keys == {("new", "JP", metric, "worse") for metric in ("roc_auc", "log_loss")}
    for text in (str(result), result.to_markdown(), result._repr_html_()):
        assert "new is worse than prod in 1 group: JP." in " ".join(text.split())
    assert "new is worse than prod in 1 group: JP" in " ".join(
        str(gm.compare(Y_TRUE, MODELS, by=COUNTRY)).split()
    )


def test_margin_shifts_regression_test():
    result = gm.compare(Y_TRUE, MODELS, ["ap", "log_loss"], by=COUNTRY, baseline="prod")
    assert not len(result.regressions(0.5)["model"])
    assert result.regressions({"ap": 0.5})["metric"].tolist() == ["log_loss"]
    regressions = filter_rows(result.regressions(0.05), metric="ap")
    statistic = (-regressions["difference"] - 0.05) / regressions["standard_error"]
    degrees_of_freedom = np.bincount(Y_TRUE[COUNTRY == "JP"]).min() - 1
    np.testing.assert_allclose(regressions["p_value"], stats.t.sf(statistic, degrees_of_freedom))
    assert 15 <= (regressions["p_adjusted"] / regressions["p_value"]).round().item() <= 16
    for margin, message in [(-0.1, "from 0 up"), ({"log_los": 1}, "Did you mean 'log_loss'")]:
        with pytest.raises(ValueError, match=message):
            result.regressions(margin)
    with pytest.raises(ValueError, match="pass baseline"):
        gm.compare(Y_TRUE, MODELS).regressions()


def test_overall_regression_has_no_group():
    regressions = gm.compare(Y_TRUE, MODELS, "roc_auc", baseline="new").regressions()
    assert (regressions["group"].tolist(), regressions["by"].tolist()) == ([None] * 2, [None] * 2)


def test_worse_secondary_metric_is_reported():
    models = {"prod": MODELS["prod"], "new": MODELS["new"] ** 6}
    result = gm.compare(Y_TRUE, models, ["roc_auc", "log_loss"], baseline="prod")
    assert "new is worse than prod in log loss." in " ".join(str(result).split())
    line = next(line for line in str(result).splitlines() if "log loss  " in line and "+" in line)
    low, high = result.tests["low"][1], result.tests["high"][1]
    assert line.split()[-4:] == [f"{low:.4f}", "to", f"{high:.4f}", "worse"]


def test_truncated_leaderboard_keeps_worse_results():
    models = {f"m{n}": MODELS["new"] ** (1 + 9 * (n > 24)) for n in range(30)}
    text = str(gm.compare(Y_TRUE, {"prod": MODELS["prod"]} | models, baseline="prod"))
    assert "The same goes for 2 more pairs." in " ".join(text.split())
    assert re.search(r"m29 +recall .* worse", text)


def test_duplicate_group_names_are_qualified_by_slicing():
    is_japan = np.where(COUNTRY == "JP", "yes", "no")
    result = gm.compare(Y_TRUE, MODELS, "ap", by={"a": is_japan, "b": is_japan}, baseline="prod")
    assert "2 groups: a yes and b yes." in " ".join(str(result).split())


def test_regressions_warns_about_untested_metrics():
    models = {"prod": MODELS["new"], "new": MODELS["new"] / 10}
    with pytest.warns(gm.UndefinedMetricWarning, match="no test: precision of 'new'"):
        gm.compare(Y_TRUE, models, "precision", baseline="prod").regressions()
    with pytest.warns(gm.UndefinedMetricWarning, match="Not every model is gated on accuracy"):
        gm.compare(Y_TRUE, models | {"prod": MODELS["new"] * 9}, baseline="prod").regressions()


def test_group_with_too_few_rows_has_no_verdict(backend):
    groups = np.where(
        np.isin(np.arange(ROWS), [*np.flatnonzero(Y_TRUE)[:2], *np.flatnonzero(~Y_TRUE)[:9]]),
        "tiny",
        "rest",
    )
    result = gm.compare(Y_TRUE, MODELS, ["roc_auc", "accuracy"], by=groups, baseline="prod")
    tiny = filter_rows(result.group_tests, group="tiny", model="new")
    assert tiny["verdict"].tolist() == [None, "too close"]
    assert any(note.startswith("No verdict on roc_auc in 1 of 2 groups") for note in result.notes)


@pytest.mark.parametrize(
    ("by", "metrics", "message"),
    [
        ({}, None, "empty mapping"),
        ({1: COUNTRY, "1": DEVICE}, None, "two entries that are named '1'"),
        ({"a": COUNTRY, "b": DEVICE[1:]}, None, r"by\['b'\] has 2,999"),
        ({"a": COUNTRY, "b": DEVICE}, "group_roc_auc", "one slicing"),
    ],
)
def test_invalid_by_is_rejected(by, metrics, message):
    with pytest.raises(ValueError, match=message):
        gm.compare(Y_TRUE, MODELS, metrics, by=by)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on the address space")
def test_too_many_groups_and_classes_are_rejected_under_ulimit():
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))\n"
        "import numpy as np, gpumetrics as gm; labels = np.arange(20_000) % 5000\n"
        "try: gm.compare(labels, labels, by=np.arange(20_000) // 4, backend='cpu')\n"
        "except ValueError as error: raise SystemExit(f'ValueError: {error}')"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ValueError: 5,000 groups times 5,000 classes" in run.stderr
