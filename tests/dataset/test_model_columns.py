"""Detection and naming of model columns, and joining of files by id."""

import numpy as np
import pandas as pd
import pytest

import gpumetrics as gm
from tests.cli.predictions import AREAS, ROWS, A, B, Y, compute_auc, save_table
from tests.samples import softmax

rng = np.random.default_rng(1)


def test_non_model_columns_are_skipped_with_reason(shell):
    skipped_columns = {
        "userId": (rng.integers(0, 9, ROWS), "named like an id"),
        "n": (rng.permutation(ROWS), "counts the rows"),
        "patient": (rng.permutation(ROWS) * 7, "whole numbers that all differ, like ids"),
        "userid": (np.arange(ROWS) % 9, "named like an id"),
        "visit": (np.arange(ROWS) // 2 + 100, "counts the rows"),
        "fold": (Y + 3, "not named like a model"),
        "note": (["x"] * (ROWS - 1) + ["7"], "not numbers"),
        "blank": ([""] * ROWS, "empty"),
        "guess": (A.argmax(axis=1), "predicted labels; name it with --score"),
    }
    save_table(
        "a.csv",
        {"y": Y, "a": A[:, 1], "stars": Y * 3 + 1}
        | {n: c for n, (c, _) in skipped_columns.items()},
    )
    assert shell.values("a.csv") == {"stars": 1, "a": AREAS[0]}
    assert all(
        f"{name!r} ({reason})" in shell.remarks for name, (_, reason) in skipped_columns.items()
    )
    selected_values = shell.values("a.csv", "--score", "GUESS", "--score", "fold")
    assert selected_values == {"fold": 1, "guess": compute_auc(A.argmax(axis=1))}


@pytest.mark.parametrize(
    ("negative", "positive"), [("cat", "dog"), ("0", "1"), ("No", "Yes"), ("F", "T")]
)
@pytest.mark.parametrize("pattern", ["{model}_{label}", "{label}.{model}"])
def test_binary_class_columns_form_one_model(shell, negative, positive, pattern):
    columns = {
        pattern.format(model=name, label=label.upper()): model[:, class_index]
        for name, model in [("a", A), ("b_2", B)]
        for class_index, label in [(1, positive), (0, negative)]
    }
    save_table("a.csv", {"y": np.array([negative, positive])[Y], **columns})
    assert shell.values("a.csv", "--positive", positive) == {"a": AREAS[0], "b_2": AREAS[1]}
    assert shell.values("a.csv", "--positive", negative, "--score", "a") == {"a": AREAS[0]}


def test_numbered_models_are_not_classes(shell):
    save_table("a.csv", {"y": Y, "model_0": A[:, 1], "model_1": B[:, 1]})
    assert list(shell.values("a.csv").values()) == AREAS
    y_true = np.arange(ROWS) % 3
    save_table("a.csv", {"y": y_true} | {f"m{n}": np.where(n > Y, y_true, 0) for n in range(3)})
    assert list(shell.values("a.csv", metric="accuracy")) == ["m2", "m1", "m0"]


@pytest.mark.parametrize("classes", [["F", "1e3", "NA", "007"], [10, 2, 1, 0]])
@pytest.mark.parametrize("present_class_count", [4, 3])
def test_multiclass_columns_form_one_model(shell, classes, present_class_count):
    class_indices = np.arange(ROWS) % present_class_count
    scores = softmax(rng.normal(np.eye(4)[class_indices]))
    y_true, y_pred = np.array(classes)[[class_indices, scores.argmax(axis=1)]]
    save_table(
        "net.csv", {"y": y_true, "pred": y_pred, **dict(zip(classes, scores.T, strict=True))}
    )
    expected = gm.evaluate(y_true, scores, labels=classes)
    assert shell.values("net.csv") == {"net": pytest.approx(expected["roc_auc"])}
    assert shell.values("net.csv", "--score", "pred", metric="f1") == {
        "pred": pytest.approx(expected["f1"])
    }


@pytest.fixture
def save_model(shell):
    ids = np.array(["1e3", "1000", "01", "1", *(f"r{n}" for n in range(ROWS - 4))])
    save_table("truth.csv", {"key": ids, "y": Y, "age": rng.random(ROWS), "site": Y[::-1]})

    def write_model_file(name, columns, rows=None):
        frame = pd.DataFrame({"KEY": ids, **columns})
        shell.write(
            name, frame.iloc[rng.permutation(ROWS) if rows is None else rows].to_csv(index=False)
        )
        return name

    return write_model_file


def test_files_join_on_id_in_any_row_order(shell, save_model):
    files = [
        save_model("runs/one/pred.csv", {"p": A[:, 1], "age": Y + 0.5}),
        save_model("runs/two/pred.csv", {"other": Y + 0.5, "y": B[:, 1]}),
        save_model("runs/both.csv", {"a": A[:, 1], "b": B[:, 1]}),
    ]
    values = shell.values(
        *files, "truth.csv", "--truth", "truth.csv", "--id", "key", "--by", "site"
    )
    assert values == dict(zip(["one", "two", "both:a", "both:b"], AREAS * 2, strict=True))
    assert "need --id" in shell.error(*files)


def test_labels_in_joined_files_must_agree(shell, save_model):
    a, b = (
        save_model("a.csv", {"y": Y, "p": A[:, 1]}),
        save_model("b.csv", {"p": B[:, 1], "y": Y == 1}),
    )
    assert shell.values(a, b, "--id", "key") == {"a": AREAS[0], "b": AREAS[1]}
    save_model("b.csv", {"p": B[:, 1], "y": Y ^ (np.arange(ROWS) == 7)}, rows=slice(None, None, -1))
    assert "b.csv, column 'y': the cell in data row 53 is not the label" in shell.error(
        a, b, "--id", "key"
    )


def test_missing_values_are_dropped_in_truth_row_order(shell, save_model):
    save_model("a.csv", {"p": np.where(np.arange(ROWS) < 9, np.nan, A[:, 1])})
    values = shell.values("a.csv", "--truth", "truth.csv", "--id", "key", "--drop-missing")
    assert values == {"a": gm.roc_auc_score(Y[9:], A[9:, 1])}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (slice(4, None), "truth.csv has 4 ids ('01', '1', '1000', ...) that a.csv lacks."),
        ([0, *range(ROWS)], "a.csv has more than one row for 1 id ('1e3')."),
    ],
)
def test_missing_or_duplicate_ids_are_rejected(shell, save_model, rows, message):
    save_model("a.csv", {"p": A[:, 1]}, rows)
    assert message in shell.error("a.csv", "--truth", "truth.csv", "--id", "key")


def test_ids_absent_from_truth_are_rejected(shell, save_model):
    shell.write("truth.csv", "key,y\n1,0\n01,1\n")
    error = shell.error(save_model("a.csv", {"p": A[:, 1]}), "--truth", "truth.csv", "--id", "key")
    assert "a.csv has 58 ids" in error


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["x/a.csv", "x/b.tsv"], ["a", "b"]),
        (["a.csv", "a.txt"], ["a.csv", "a.txt"]),
        (["a/1/p.csv", "a/2/p.csv", "b/1/p.csv"], ["a/1", "2", "b"]),
        (["old/*.csv", "new/"], ["old", "new"]),
        (["p.csv", "./new/p.csv"], ["p", "new"]),
        (["../p.csv", "p.csv"], ["../p", "p"]),
        (["*.csv", "old/*.csv"], ["*.csv", "old"]),
    ],
)
@pytest.mark.parametrize("working_directory", ["new/old", "x/2"])
def test_model_names_derive_from_paths_as_typed(
    shell, monkeypatch, working_directory, paths, names
):
    for path in paths:
        file = path.replace("*", "p") + "p.csv" * path.endswith("/")
        shell.write(f"{working_directory}/{file}", "id,y,s\n1,0,0.1\n2,1,0.9\n")
    monkeypatch.chdir(working_directory)
    assert list(shell.values(*paths, "--id", "id")) == names


@pytest.mark.parametrize(("negative", "positive"), [("No", "Yes"), ("0", "1")])
def test_two_logits_are_one_model(shell, negative, positive):
    logits = np.log(A) + rng.normal(size=(ROWS, 1))
    save_table(
        "a.csv",
        {
            "y": Y,
            f"logit_{negative}": logits[:, 0],
            f"logit_{positive}": logits[:, 1],
            "risk_index": B[:, 1],
        },
    )
    assert shell.values("a.csv") == {"logit": AREAS[0], "risk_index": AREAS[1]}


@pytest.mark.parametrize(
    ("classes", "column_names"),
    [
        (["cat", "dog"], ["probCat", "probDog"]),
        (["Low risk", "High risk"], ["prob_low_risk", "prob_high_risk"]),
        (["low-risk", "high-risk"], ["probLowRisk", "probHighRisk"]),
    ],
)
def test_class_columns_match_as_in_the_library(shell, classes, column_names):
    y_true, scores = np.array(classes)[Y], pd.DataFrame(A, columns=column_names)
    expected = gm.evaluate(y_true, scores, "roc_auc", pos_label=classes[1])["roc_auc"]
    file = save_table("a.csv", scores.assign(y=y_true))
    assert shell.values(file, "--positive", classes[1]) == pytest.approx({"prob": expected})
    assert expected == pytest.approx(AREAS[0])
