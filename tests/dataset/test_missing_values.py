"""Missing predictions are attributed to their model, and missing group values form a group."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import gpumetrics as gm
from gpumetrics.dataset.loader import load_dataset
from gpumetrics.dataset.options import DatasetOptions
from gpumetrics.io import session
from tests.cli.predictions import AREAS, IDS, ROWS, A, B, Y, save_table

ROW = np.arange(ROWS)
COUNTRY = np.array(["DE", "JP", "US"])[ROW // 20]
DEVICE = np.array(["iOS", "web"])[ROW % 2]
IS_OUTAGE = (COUNTRY == "JP") | (ROW == 0)
CANDIDATE = np.where(IS_OUTAGE[:, None], np.nan, B)
ROLES = {"id": IDS, "y": Y, "country": COUNTRY}
TABLE = pd.DataFrame(ROLES | {"prod": A[:, 1], "new": CANDIDATE[:, 1]})


def find_missing_predictions(*files, baseline="prod", **options):
    required = [
        f.name for f in dataclasses.fields(DatasetOptions) if f.default is dataclasses.MISSING
    ]
    defaults = {"label": "y", "scores": [], "ids": [], "by": ["country"], "files": list(files)}
    request = DatasetOptions(
        **dict.fromkeys(required) | defaults | options, is_gated=True, baseline=baseline
    )
    with session.open_read_session(has_one_file=len(files) == 1) as read_session:
        predictions = load_dataset(request, read_session, progress=False)
        return predictions.find_missing_predictions(baseline)


def save_layout(layout):
    """Return the files and the options of `TABLE` in that layout."""
    runs = [TABLE[list(ROLES)].assign(p=TABLE[name], m=name) for name in ("prod", "new")]
    match layout:
        case "class columns":
            scores = {"prod_0": A[:, 0], "prod_1": A[:, 1], "new_0": B[:, 0]}
            return [save_table("t.csv", ROLES | scores | {"new_1": CANDIDATE[:, 1]})], {}
        case "predicted labels":
            return [save_table("t.csv", TABLE.round())], {}
        case "arrays":
            np.savez("t.npz", **ROLES, prod=A, new=CANDIDATE)
            return ["t.npz"], {}
        case "multilabel arrays":
            np.savez("t.npz", **ROLES | {"y": np.eye(2, dtype=int)[Y]}, prod=A, new=CANDIDATE)
            return ["t.npz"], {}
        case "joined files":
            save_table("new.parquet", runs[1][["id", "p"]][::-1])
            return [save_table("prod.csv", runs[0]), "new.parquet"], {"ids": ["id"]}
        case "long table":
            save_table("t.parquet", pd.concat(runs).sample(frac=1, random_state=0))
            return ["t.parquet"], {"ids": ["id"], "model_column": "m"}
        case "runs":
            scores = {"prod_seed3": A[:, 1], "new_seed3": B[:, 1], "new_seed4": CANDIDATE[:, 1]}
            return [save_table("t.csv", ROLES | scores)], {"run_pattern": r"seed\d"}
    return [save_table(layout, TABLE)], {}


LAYOUTS = ["t.csv", "t.parquet", "class columns", "predicted labels", "arrays", "multilabel arrays"]
LAYOUTS += ["joined files", "long table", "runs"]


@pytest.mark.usefixtures("shell")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_missing_predictions_name_model_and_groups(monkeypatch, layout):
    monkeypatch.setattr(session, "BYTES_IN_MEMORY", 0)
    files, options = save_layout(layout)
    assert find_missing_predictions(*files, **options) == [("new", 21, ["JP", "DE"])]
    with pytest.raises(ValueError, match="--drop-missing"):
        find_missing_predictions(*files, baseline="new", **options)


@pytest.mark.usefixtures("shell")
def test_rows_without_baseline_or_label_are_not_attributed_to_candidate():
    columns = {"prod": TABLE["prod"].mask(ROW == 0), "y": TABLE["y"].mask(ROW == 20)}
    save_table("t.csv", TABLE.assign(**columns, device=DEVICE))
    options = {"drop_missing": True, "by": ["country,device"]}
    assert find_missing_predictions("t.csv", **options) == [("new", 19, ["JP / web", "JP / iOS"])]
    assert find_missing_predictions("t.csv", baseline=None, drop_missing=True) == [
        ("prod", 1, ["DE"]),
        ("new", 20, ["JP", "DE"]),
    ]


@pytest.mark.usefixtures("shell")
@pytest.mark.parametrize("files", [["prod.csv", "new.csv"], ["new.csv", "prod.csv"]])
def test_outage_is_reported_if_candidate_file_also_lacks_labels(files):
    save_table("prod.csv", TABLE.drop(columns="new"))
    save_table("new.csv", TABLE.drop(columns="prod").assign(y=TABLE["y"].mask(IS_OUTAGE)))
    missing = find_missing_predictions(*files, ids=["id"], drop_missing=True)
    assert missing == [("new", 21, ["JP", "DE"])]


@pytest.mark.usefixtures("shell")
def test_candidate_without_any_prediction_is_an_error():
    with pytest.raises(ValueError, match=r"'new' \(60 rows\)"):
        find_missing_predictions(
            save_table("t.csv", TABLE.assign(new=np.nan)), scores=["prod", "new"]
        )


@pytest.mark.parametrize("options", [[], ["--drop-missing"]])
@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.jsonl", "t.npz", "partitioned"])
def test_missing_group_value_is_a_group_that_sorts_last(shell, name, options):
    sizes = np.array([10, np.nan, 9])[ROW // 20]
    frame = pd.DataFrame({"y": Y, "a": A[:, 1], "size": sizes, "device": DEVICE})
    if name == "partitioned":
        frame.astype({"size": "Int64"}).to_parquet(name, partition_cols=["size"])
    elif name == "t.npz":
        np.savez(name, y=Y, a=A[:, 1], size=sizes, device=DEVICE)
    else:
        save_table(name, frame)
    result = shell.json(name, "--by", "size", "--by", "device,size", "--metric", "auc", *options)
    values = {record["group"]: record["value"] for record in result["metrics"]}
    assert [float(group) for group in list(values)[1:3]] == [9, 10]
    assert list(values)[3::3] == ["(missing)", "iOS / (missing)", "web / (missing)"]
    assert values["(missing)"] == pytest.approx(gm.roc_auc_score(Y[20:40], A[20:40, 1]))
    assert result["rows"] == ROWS


def test_literal_missing_group_merges_with_empty_fields(shell):
    save_table("t.csv", {"y": Y, "a": A[:, 1], "g": np.array(["", "(missing)"])[ROW % 2]})
    records = shell.json("t.csv", "--by", "g", "--metric", "roc_auc")["metrics"]
    assert [(r["group"], r["value"]) for r in records[1:]] == [("(missing)", AREAS[0])]
