"""The names that --metric takes, and the remedies that the library's errors name."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest

import gpumetrics as gm
from tests.cli.predictions import AGE, ROWS, A, B, Y, save_table
from tests.samples import softmax

ROW = np.arange(ROWS)
Y4 = np.random.default_rng(1).permutation(ROWS) % 4
C, D = (softmax(np.random.default_rng(skill).normal(np.eye(4)[Y4] * skill)) for skill in (2, 1))
PETS = np.array(["cat", "dog", "fox", "owl"])


def by_class(model, scores):
    return {f"{model}_{number}": column for number, column in enumerate(scores.T)}


def marked(labels, mark):
    return np.where(ROW % 10 == 3, mark, labels)


BINARY = {
    "recall@threshold=0.3": "recall at 0.3",
    "f2": "F2",
    "iou": "Jaccard",
    "auroc": "ROC AUC",
    "f1_weighted": "F1 (weighted)",
    "gini": "Gini",
}
MULTICLASS = {"f1_weighted": "F1 (weighted)", "top_3_accuracy": "top", "iou_micro": "Jaccard (mi"}


@pytest.mark.parametrize(
    ("y", "models", "titles"), [(Y, {"a": A, "b": B}, BINARY), (Y4, {"a": C, "b": D}, MULTICLASS)]
)
def test_every_name_is_in_every_format(shell, y, models, titles):
    columns = by_class("a", models["a"]) | by_class("b", models["b"])
    arguments = [save_table("p.parquet", {"y": y, "g": ROW % 2} | columns), "--by", "g"]
    arguments += ["--resamples", 20, *(f"--metric={name}" for name in titles)]
    expected = gm.compare(y, models, list(titles), by={"g": (ROW % 2).astype(str)}, n_resamples=20)
    result = shell.json(*arguments, "--report", "r.html")
    assert result == expected.to_dict()
    rows = csv.DictReader(io.StringIO(shell.run(*arguments, "--format", "csv").stdout))
    assert list(dict.fromkeys(row["metric"] for row in rows)) == list(titles)
    texts = [shell.run(*arguments, "--format", form).stdout for form in ("table", "markdown")]
    for text in (*texts, Path("r.html").read_text()):
        assert [title for title in titles.values() if title not in text] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("aurok", "Did you mean 'auroc'?"),
        ("accuracy_micro", "takes no average"),
        ("recall@threshold=high", "is not a finite number"),
        ("Group_ROC_AUC", "exactly one --by"),
    ],
)
def test_bad_name_is_refused_before_the_files_are_read(shell, name, message):
    assert message in shell.error("absent.csv", "--metric", "f1", "--metric", name)


def test_model_that_a_metric_does_not_apply_to_can_be_left_out(shell):
    save_table("a.csv", {"y": Y4, "pred": D.argmax(axis=1)} | by_class("p", C))
    arguments = ["a.csv", "--metric", "top_3_accuracy"]
    assert re.search("to model 'pred'.*name the others with --score", shell.error(*arguments))
    assert list(shell.values(*arguments, "--score", "p", metric="top_3_accuracy")) == ["p"]
    assert "--score" not in shell.error(*arguments, "--score", "pred")


@pytest.mark.parametrize("threshold", [None, 1.3])
def test_two_logits_decide_as_in_the_library(shell, threshold):
    logits = np.log(A) + ROW[:, None]
    save_table("a.parquet", {"y": Y} | by_class("logit", logits))
    options = ["--threshold", threshold] if threshold else []
    expected = gm.evaluate(Y, logits, "f2", threshold=threshold)["f2"]
    assert shell.values("a.parquet", "--metric", "f2", *options, metric="f2") == {"logit": expected}


@pytest.mark.parametrize("mark", [-100, 255])
@pytest.mark.parametrize(
    ("y", "models"),
    [(Y, {"p": A[:, 1]}), (Y, by_class("logit", np.log(A))), (Y4, {"pred": C.argmax(axis=1)})],
)
def test_remedy_for_padding_works(shell, mark, y, models):
    error = shell.error(save_table("a.csv", {"y": marked(y, mark)} | models))
    assert re.search(f"column 'y' has the label {mark}, .* as --ignore-label", error)
    assert len(shell.values("a.csv", "--ignore-label", mark, metric="accuracy")) == 1


REMEDIES = {
    "for which another model has no column: 7. To leave a model out": (
        {"y": Y4, "pred": marked(Y4, 7)} | by_class("p", C),
        "--score p --score pred",
    ),
    "Correct those predictions, or name other models with --score": (
        {"y": PETS[Y], "pred": PETS[marked(Y, 2)]},
        "--positive dog",
    ),
    "say which with --positive": ({"y": PETS[Y4], "pred": Y4[::-1]}, ""),
    "--positive 'owl' is not one of the classes": (
        {"y": PETS[Y], "logit_cat": A[:, 0] * 9, "logit_dog": A[:, 1] * 9},
        "--positive owl",
    ),
    "--positive applies to binary input": ({"y": Y4} | by_class("p", C), "--positive 1"),
    "--threshold does not apply": ({"y": Y4} | by_class("p", C), "--threshold 0.3"),
    "Name the column that it is meant for with --score": (
        {"y": Y} | by_class("p", np.where(ROW[:, None] == 5, 0.2, A)),
        "--threshold 0.3",
    ),
    "the file needs a column for each class": ({"y": marked(Y4, 255)} | by_class("p", C), ""),
    "For scores, pass --threshold": ({"y": Y, "p": A[:, 1], "age": AGE}, "--metric f2"),
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_errors_name_no_python_arguments(shell, remedy):
    columns, options = REMEDIES[remedy]
    error = shell.error(save_table("a.csv", columns), *options.split())
    assert remedy in error
    assert not re.search("pos_label|y_true|task=|(in|Pass|that) labels", error)
