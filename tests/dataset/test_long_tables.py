"""Several runs on the same rows are never implicitly pooled into one model."""

import numpy as np
import pandas as pd
import pytest

from tests.cli.predictions import AREAS, IDS, ROWS, A, B, Y, save_table

RUNS = {
    name: pd.DataFrame({"id": IDS, "y": Y, "score": model[:, 1]})
    for name, model in [("a", A), ("b", B)]
}
LONG = pd.concat([run.assign(run=name) for name, run in RUNS.items()], ignore_index=True)
SHUFFLED = LONG.sample(frac=1, random_state=0)
LAYOUTS = {
    "in blocks": LONG,
    "by id": LONG.sort_values("id"),
    "numbered": LONG.assign(run=LONG.index // ROWS),
    "shuffled": SHUFFLED,
    "a row short": SHUFFLED[1:],
    "no ids": SHUFFLED.drop(columns="id"),
    "another name": SHUFFLED.rename(columns={"run": "arch"}),
    "another name, no ids": LONG.rename(columns={"run": "arch"}).drop(columns="id"),
    "in turns, no ids": LONG.sort_values(["id", "run"])
    .rename(columns={"run": "arch"})
    .drop(columns="id"),
    "with seeds": pd.concat([SHUFFLED.assign(seed=seed) for seed in range(3)]),
    "no run": SHUFFLED.drop(columns="run"),
    "no run, no ids": LONG[["y", "score"]],
}


@pytest.mark.parametrize("table", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("options", [[], ["--score", "score"]])
def test_long_table_without_model_column_is_rejected(shell, table, options):
    assert "pool several models as one" in shell.error(save_table("a.csv", table), *options)


def test_runs_may_be_evaluated_as_groups(shell):
    assert "--by 'run'" in shell.error(save_table("a.csv", LONG), "--cluster", "id")
    result = shell.json("a.csv", "--by", "run", "--metric", "roc_auc")
    assert [record["value"] for record in result["metrics"][1:]] == AREAS
    assert "pool them" in result["notes"][0]
    assert "--model-column" in shell.error("a.csv", "--id", "id")


@pytest.mark.parametrize("path", ["model={}/p.parquet", "arch={}/day=1/p.csv", "{}.csv"])
@pytest.mark.parametrize("columns", [["id", "y", "score"], ["y", "score"]])
def test_runs_saved_as_shards_are_rejected(shell, path, columns):
    for name, run in RUNS.items():
        save_table(f"all/{path.format(name)}", run[columns])
    assert "pool several models as one" in shell.error("all")


def test_directories_passed_separately_are_models(shell):
    directories = [
        save_table(f"model={name}/p.csv", run).split("/")[0] for name, run in RUNS.items()
    ]
    assert shell.values(*directories, "--id", "id") == dict(zip(directories, AREAS, strict=True))


def test_repeated_measurements_require_cluster_option(shell):
    save_table("a.csv", LONG.rename(columns={"run": "eye", "id": "patient_id"}))
    assert "--cluster" in shell.error("a.csv")
    assert shell.json("a.csv", "--cluster", "patient_id")["rows"] == 2 * ROWS


ROW = np.arange(2 * ROWS)
ORDINARY_TABLES = {
    "visits": {"patient_id": ROW % ROWS, "visit": ROW // ROWS, "y": [*Y, *Y[::-1]]},
    "stratified folds": {"fold": ROW // 30, "index": ROW % 30, "y": ROW % 30 >= 10},
    "queries": {"query_id": ROW // 4, "rank": ROW % 4, "y": ROW % 4 == 0},
    "slides": {"patient_id": ROW // 2, "y": Y.repeat(2)},
    "images": {"image_id": ROW, "patient_id": ROW // 2, "side": ROW % 2, "y": Y.repeat(2)},
    "cars": {"model": np.where(ROW < 50, "van", "bus"), "y": [*Y, *Y[::-1]]},
}


@pytest.mark.parametrize("columns", ORDINARY_TABLES.values(), ids=ORDINARY_TABLES)
def test_ordinary_table_is_not_detected_as_long(shell, columns):
    save_table("a.csv", columns | {"score": LONG["score"]})
    assert shell.json("a.csv")["rows"] == 2 * ROWS
