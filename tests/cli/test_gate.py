"""The options that fail a build, and those that came with them."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

import gpumetrics as gm
from tests.cli.predictions import save_table

rng = np.random.default_rng(0)
ROWS = 12_000
Y = rng.random(ROWS) < 0.3
COUNTRY, DEVICE = rng.choice(["DE", "JP", "US"], ROWS), rng.choice(["iOS", "web"], ROWS)
SHARED = rng.normal(size=ROWS)
IS_HURT = (COUNTRY == "JP") & (DEVICE == "iOS")


def simulate_scores(skill):
    return expit(skill * Y + 0.9 * SHARED + 0.4 * rng.normal(size=ROWS) - 1.5)


MODELS = {
    "prod": simulate_scores(1.5),
    "twin": simulate_scores(1.5),
    "cand": simulate_scores(np.where(IS_HURT, 1.0, 1.7)),
}
GATE = ["--baseline", "prod", "--by", "country", "--by", "country,device", "--fail-if-worse"]
GATE += ["--cluster", "user_id"]


@pytest.fixture
def ads(shell):
    rows = {"y": Y, "country": COUNTRY, "device": DEVICE, "user_id": np.arange(ROWS) // 3}
    return lambda *names: save_table("ads.parquet", rows | {name: MODELS[name] for name in names})


def test_regression_in_one_group_fails_in_every_format(shell, ads):
    arguments = [ads("prod", "cand"), *GATE, "--margin", 0.002, "--report", "r.html"]
    runs = {f: shell.run(*arguments, "--format", f) for f in ("table", "markdown", "json", "csv")}
    assert {run.exit_code for run in runs.values()} == {1}
    said = "cand is worse than prod by more than 0.002 in JP / iOS"
    assert all(said in run.stderr for run in runs.values())
    assert runs["markdown"].stdout.startswith(f"### ❌ The release gate fails\n\n{said}")
    assert "regression in" in runs["table"].stdout
    page = Path("r.html").read_text("utf-8")
    assert page.index(said) < page.index("<h2>Regressions") < page.index("<h2>Leaderboard")
    assert "column user_id: 4,000" in page
    result = json.loads(runs["json"].stdout)
    assert not result["passed"]
    assert (result["regressions"][0]["by"], result["regressions"][0]["group"]) == (
        "country,device",
        "JP / iOS",
    )
    marked = [
        row
        for row in csv.DictReader(io.StringIO(runs["csv"].stdout))
        if row["regression"] == "True"
    ]
    assert len(marked) == len(result["regressions"])


def test_equal_model_or_a_wide_margin_passes(shell, ads):
    assert shell.json(ads("prod", "twin"), *GATE)["passed"]
    assert shell.json(ads("prod", "cand"), *GATE, "--margin", 0.3)["regressions"] == []


@pytest.mark.parametrize(
    ("rules", "status"),
    [
        (["roc_auc >= 0.86"], 0),  # The baseline misses it.
        (["roc_auc>=0.86", "recall@fpr=0.01 >= 0.6"], 1),
        (["log_loss <= 0.2"], 1),
    ],
)
def test_requirements(shell, ads, rules, status):
    assert gm.roc_auc_score(Y, MODELS["prod"]) < 0.86
    options = [word for rule in rules for word in ("--require", rule)]
    run = shell.run(ads("prod", "cand"), "--baseline", "prod", *options)
    assert run.exit_code == status
    assert ("cand misses" in run.stdout) == bool(status)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fail-if-worse"], "needs --baseline"),
        (["--margin", "0.1"], "only with --fail-if-worse"),
        (["--allow-inconclusive"], "only with --fail-if-worse"),
        (["--baseline", "a", "--fail-if-worse", "--margin", "much"], "--margin"),
        (["--require", "f1 > 0.5"], ">= or <="),
        (["--require", "f11x >= 0.5"], "Unknown metric"),
        (["--metric", "ndcg"], "--query"),
        (["--confidence", "95"], "between 0 and 1"),
        (["--runs", "("], "not a regular expression"),
    ],
)
def test_bad_options_are_refused_before_any_file_is_read(shell, options, message):
    assert message in shell.error("absent.csv", *options)


def test_gate_with_only_the_baseline_is_an_error(shell, ads):
    assert "none is gated" in shell.error(ads("prod"), *GATE)


def test_queries_folds_patterns_and_the_level(shell):
    rows = {"q": np.arange(ROWS) // 10, "part": np.arange(ROWS) // 2000}
    save_table(
        "a.csv", {"y": Y, **rows, "old": MODELS["prod"], "new_1": MODELS["twin"], "new_2": SHARED}
    )
    options = "--score new_* --query q --fold part --metric ndcg@3 --confidence 0.9"
    models = {"new_1": MODELS["twin"], "new_2": SHARED}
    expected = gm.compare(
        Y, models, "ndcg@3", queries=rows["q"], folds=rows["part"], confidence=0.9
    )
    assert shell.json("a.csv", *options.split())["tests"] == [
        pytest.approx(test) for test in expected.to_dict()["tests"]
    ]


@pytest.mark.parametrize("mark", ["-100", "unknown"])
def test_ignored_label_leaves_its_scores_unchecked(shell, mark):
    shell.write("a.csv", f"y,a\n0,0.1\n{mark},oops\n1,0.9\n{mark},\n0,0.3\n")
    result = shell.json("a.csv", "--ignore-label", mark)
    assert (result["rows"], result["notes"][0]) == (3, f"Left out 2 rows whose label is {mark}.")


def test_gate_never_passes_what_it_did_not_test(shell):
    rows = {"y": Y, "prod": MODELS["prod"], "twin": MODELS["twin"]}
    gate = ["--baseline", "prod", "--fail-if-worse"]
    assert "'diverged' (empty)" in shell.error(
        save_table("a.csv", rows | {"diverged": np.nan}), *gate
    )
    np.savez("a.npz", **rows, short=SHARED[1:])
    assert "'short' (another number of rows)" in shell.error("a.npz", *gate)
    assert (
        shell.run(save_table("a.csv", rows | {"c": DEVICE}), *gate, "--cluster", "c").exit_code == 3
    )


def test_inconclusive_gate_has_status_3_in_every_format(shell):
    file = save_table("a.parquet", {"y": Y, "prod": MODELS["prod"], "new": 5 * MODELS["prod"]})
    gate = [file, "--baseline", "prod", "--fail-if-worse"]
    table, markdown, csv_run, json_run = (
        shell.run(*gate, "--format", name) for name in ("table", "markdown", "csv", "json")
    )
    assert {run.exit_code for run in (table, markdown, csv_run, json_run)} == {3}
    assert all("inconclusive" in run.stdout for run in (table, markdown))
    decision = json.loads(json_run.stdout)
    assert (decision["status"], decision["passed"]) == ("inconclusive", False)
    assert "log_loss" in [row["metric"] for row in decision["unresolved"]]
    allowed = shell.json(*gate, "--allow-inconclusive", "--report", "r.html")
    assert (allowed["status"], allowed["passed"]) == ("inconclusive", True)
    assert "The release gate is inconclusive" in Path("r.html").read_text("utf-8")


def test_allow_inconclusive_does_not_allow_a_regression(shell, ads):
    assert shell.run(ads("prod", "cand"), *GATE, "--allow-inconclusive").exit_code == 1


@pytest.mark.parametrize("output_format", ["table", "markdown"])
def test_grouping_by_a_float_column_is_inconclusive_and_short(shell, output_format):
    columns = {"y": Y, "prod": MODELS["prod"], "twin": MODELS["twin"], "price": SHARED}
    options = ["--baseline", "prod", "--by", "price", "--fail-if-worse", "--format", output_format]
    run = shell.run(save_table("a.parquet", columns), *options)
    assert run.exit_code == 3
    assert len(run.stdout + run.stderr) < 20_000


@pytest.mark.parametrize("options", [[], ["--drop-missing"]])
def test_candidate_that_is_missing_in_a_group_fails(shell, options):
    candidate = np.where(COUNTRY == "JP", np.nan, MODELS["twin"])
    file = save_table(
        "a.csv", {"y": Y, "country": COUNTRY, "prod": MODELS["prod"], "new": candidate}
    )
    gate = ["--baseline", "prod", "--by", "country", "--fail-if-worse", "--allow-inconclusive"]
    run = shell.run(file, *gate, *options)
    assert run.exit_code == 1
    assert f"new has no prediction for {(COUNTRY == 'JP').sum():,} rows, in JP." in run.stderr


@pytest.mark.parametrize("column", ["y", "prod", "user_id"])
@pytest.mark.parametrize("remaining_row_count", [0, 2])
def test_group_whose_rows_are_dropped_is_inconclusive(shell, column, remaining_row_count):
    columns = {"y": Y, "country": COUNTRY, "user_id": np.arange(ROWS) // 3, "prod": MODELS["prod"]}
    columns["new"] = np.where(COUNTRY == "JP", 1 - MODELS["prod"], MODELS["prod"])
    columns[column] = columns[column].astype(float)
    columns[column][np.flatnonzero(COUNTRY == "JP")[remaining_row_count:]] = np.nan
    gate = ["--baseline", "prod", "--by", "country", "--cluster", "user_id", "--fail-if-worse"]
    run = shell.run(save_table("a.csv", columns), *gate, "--drop-missing", "--format", "json")
    assert run.exit_code == 3
    unresolved = [(row["group"], row["rows"]) for row in json.loads(run.stdout)["unresolved"]]
    assert unresolved == [("JP", (COUNTRY == "JP").sum())]


@pytest.mark.parametrize("by", ["country", "country,device", "version", "device,version"])
def test_rows_dropped_evenly_from_all_groups_pass(shell, by):
    columns = {"y": np.where(np.arange(ROWS) % 5, Y, np.nan), "country": COUNTRY}
    columns["device"] = np.where(DEVICE == "iOS", "iOS / iPadOS", DEVICE)
    columns["version"] = np.resize([1.0, 2.5, np.nan], ROWS)
    file = save_table("a.parquet", columns | {"prod": MODELS["prod"], "new": MODELS["prod"]})
    gate = ["--baseline", "prod", "--by", by, "--fail-if-worse", "--drop-missing"]
    assert shell.run(file, *gate, "--score", "prod", "--score", "new").exit_code == 0


def test_margins_by_metric_and_in_percent(shell, ads):
    gate = [ads("prod", "cand"), *GATE, "--metric", "roc_auc", "--metric", "f1"]
    run = shell.run(*gate, "--margin", "90%", "--margin", "auc=0.002", "--format", "json")
    assert {row["metric"] for row in json.loads(run.stdout)["regressions"]} == {"roc_auc"}
    assert all(word in shell.error(*gate, "--margin", 1) for word in ("--margin", "roc_auc", "1%"))


def test_top_of_weighted_rows_asks_for_weight_type(shell):
    file = shell.write("a.csv", "y,s,w\n1,0.9,100\n0,0.8,100\n0,0.7,1\n1,0.6,1\n")
    arguments = [file, "--weight", "w", "--metric", "precision@2"]
    assert "--weight-type" in shell.error(*arguments)
    for weight_type, expected in ("sampling", 1), ("value", 0.5):
        values = shell.values(*arguments, "--weight-type", weight_type, metric="precision@2")
        assert values == {"s": expected}


def test_group_names_stay_as_in_the_file(shell):
    names = np.array(["東京\u3000都", "می\u200cرود", "-1"])
    file = save_table("a.csv", {"y": Y, "prod": MODELS["prod"], "group": np.resize(names, ROWS)})
    run = shell.run(file, "--by", "group", "--format", "csv", "--report", "r.html")
    assert {row["group"] for row in csv.DictReader(io.StringIO(run.stdout))} == {"", *names}
    assert all(name in Path("r.html").read_text("utf-8") for name in names)


def test_rule_keeps_all_the_digits_of_its_limit(shell):
    shell.write("a.csv", "y,p\n0,0.1\n1,0.9\n0,0.7\n1,0.8\n")
    rules = ["--require", "accuracy >= 0.75", "--require", "accuracy >= 0.7500001"]
    assert (
        "accuracy >= 0.75 is met. p misses accuracy >= 0.7500001."
        in shell.run("a.csv", *rules).stderr
    )


@pytest.mark.parametrize(
    "classes", ["0123", ["void", "road", "car", "sky"]], ids=["numbers", "text"]
)
def test_ignored_label_is_no_class_when_it_is_predicted(shell, classes):
    y_true = np.array(list(classes))[[0] * 10 + [1, 2, 3] * 100]
    y_pred = np.where(np.arange(len(y_true)) == 10, classes[0], y_true)
    file = save_table("a.csv", {"y": y_true, "prediction": y_pred})
    values = shell.values(file, "--ignore-label", classes[0], "--metric", "iou", metric="iou")
    assert values == pytest.approx({"prediction": 2.99 / 3})


def test_rule_that_never_fires_is_not_read_as_logits(shell):
    file = save_table("a.csv", {"y": Y, "rule": 0, "network": 4.0 * Y - 2.5})
    values = shell.values(
        file, "--logits", "--score", "rule", "--score", "network", metric="recall"
    )
    assert values == {"rule": 0, "network": 1}


def test_pixels_are_clustered_by_image_unless_declared_independent(shell):
    masks = rng.integers(0, 3, (3, 8, 5, 5))
    for name, array in zip(["labels", "a", "b"], masks, strict=True):
        np.save(name, array)
    arguments = ["a.npy", "b.npy", "--truth", "labels.npy", "--metric", "accuracy"]
    assert shell.json(*arguments)["tests"][0]["method"] == "influence"
    assert "--no-cluster" in shell.remarks
    assert shell.json(*arguments, "--no-cluster")["tests"][0]["method"] == "mcnemar"


@pytest.mark.parametrize("ignored_label", ["-100", "unknown"])
def test_ignored_row_may_predict_the_ignored_label(shell, ignored_label):
    file = shell.write("a.csv", f"y,pred\n0,0\n{ignored_label},{ignored_label}\n1,1\n0,1\n")
    values = shell.values(file, "--ignore-label", ignored_label, "--score", "pred", metric="f1")
    assert values == pytest.approx({"pred": 2 / 3})
