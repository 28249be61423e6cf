"""Ambiguous input gives the correct value, or an error whose remedy leads to it."""

import json
import unicodedata

import numpy as np
import pandas as pd
import pytest

from tests.cli.predictions import AGE, AREAS, IDS, ROWS, A, B, Y, save_table

rng = np.random.default_rng(0)
ROW = np.arange(ROWS)
CLASSES = ROW % 4
PREDICTED = np.where(ROW < 6, (CLASSES + 1) % 4, CLASSES)
ACCURACY = 0.9
IS_CORRECT = rng.random(ROWS) < 0.7
ANIMALS = np.array(["cat", "dog", "eel", "fox"])


@pytest.mark.parametrize("name", ["acc", "is_correct", "score", "llama"])
@pytest.mark.parametrize("dtype", [int, float, bool])
def test_correctness_column_is_not_read_as_predicted_classes(shell, name, dtype):
    save_table("a.csv", {"doc_id": ROW, "y": CLASSES, name: IS_CORRECT.astype(dtype)})
    assert f"{name!r} in a.csv holds only 0 and 1" in shell.error("a.csv")


@pytest.mark.parametrize("labels", [Y, ANIMALS[Y], CLASSES + 1, ANIMALS[CLASSES]])
def test_correctness_column_is_rejected_in_joined_files(shell, labels):
    files = [
        save_table(f"{name}.jsonl", {"id": IDS, "y": labels, "acc": IS_CORRECT * 1})
        for name in "ab"
    ]
    assert "'acc' in a.jsonl holds only 0 and 1" in shell.error(*files, "--id", "id")


def test_correctness_column_is_skipped_beside_predictions(shell):
    save_table("a.csv", {"y": CLASSES, "pred": PREDICTED, "correct": PREDICTED == CLASSES})
    assert shell.values("a.csv", metric="accuracy") == {"pred": ACCURACY}
    assert "holds only 0 and 1" in shell.error("a.csv", "--score", "correct")


def test_classifier_that_predicts_two_of_four_classes_is_read(shell):
    save_table("a.csv", {"y": CLASSES, "stump": CLASSES % 2})
    assert shell.values("a.csv", metric="accuracy") == {"stump": 0.5}
    save_table("a.csv", {"y": CLASSES, "stump": IS_CORRECT * 1})
    expected = {"stump": np.mean(IS_CORRECT == CLASSES)}
    assert shell.values("a.csv", "--score", "stump", metric="accuracy") == expected


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("u1 real -0.9\nu2 fake 0.1\nu3 real 0.8\nu4 fake 0.2\n", "real"),
        ("u1,real,fake\nu2,fake,fake\nu3,real,real\n", "real"),
        ("1,0.93\n0,0.12\n1,0.8\n0,0.3\n", "1"),
        ("u1,real,7\n" + "u2,fake,3\n" * 300 + "u3,real,8\n", "real"),
    ],
    ids=["scores", "labels", "numbers", "rare class"],
)
def test_first_data_row_is_not_taken_for_header(shell, text, label):
    assert "may have no header" in shell.error(shell.write("a.txt", text), "--label", label)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("spam,0.1,p\nspam,0.9,0.8\nham,0.1,0.2\n", ["--label", "spam", "--positive", "spam"]),
        ("0,1\n0,0.1\n1,0.9\n", ["--label", "0"]),
        ("y,0.1,0.01\n0,0.1,0.2\n1,0.9,0.8\n", []),
        ("y,m\nx,x\ny,y\nz,z\n", []),
        ("y,m\n#cats,#cats\n#,#\n--,--\n#dogs,#dogs\n", []),
        ("y,m\n[CLS],[CLS]\n[SEP],[SEP]\n[PAD],[PAD]\n", []),
    ],
)
def test_unusual_names_and_classes_are_read(shell, text, options):
    assert set(shell.values(shell.write("a.csv", text), *options, metric="accuracy").values()) == {
        1
    }


TEXT = "y,pred\n" + "cat,cat\ndog,dog\neel,eel\n" * 2


@pytest.mark.parametrize("header", ["y,pred", "\ufeffy,pred", "Y,PRED", "y,other", "pred,y"])
def test_repeated_header_is_rejected(shell, header):
    error = shell.error(shell.write("a.csv", f"{TEXT}{header}\ncat,cat\n"))
    assert "data row 7 repeats the header" in error


@pytest.mark.parametrize("footer", ["# end", "#end", "(6 rows)", "-----,-----", "# end\n# bye"])
@pytest.mark.parametrize("options", [[], ["--drop-missing"]])
def test_footer_is_rejected(shell, footer, options):
    error = shell.error(shell.write("a.csv", f"{TEXT}{footer}\n"), *options)
    assert "is a comment or a footer" in error


@pytest.mark.parametrize("line", ["y", "#end"])
def test_non_data_row_is_rejected_in_file_of_one_column(shell, line):
    for name in ("truth.csv", "a.csv"):
        shell.write(name, f"y\ncat\ndog\neel\n{line}\n")
    assert "data row 4" in shell.error("a.csv", "--truth", "truth.csv", "--same-order")


ACCENTED = np.array(["café", "thé", "New York", "eau"])
DECOMPOSED = np.array([unicodedata.normalize("NFD", word) for word in ACCENTED])
NO_BREAK = np.char.replace(ACCENTED, " ", "\u00a0")
PADDED, UNPADDED = np.array(["08", "09", "10", "11"]), np.array(["8", "9", "10", "11"])


def mix_spellings(first, second):
    return np.where(ROW // 4 % 2, first[CLASSES], second[CLASSES])


@pytest.mark.parametrize(
    ("labels", "predicted_classes"),
    [
        (ANIMALS[CLASSES], np.char.title(ANIMALS)),
        (ACCENTED[CLASSES], DECOMPOSED),
        (mix_spellings(ACCENTED, DECOMPOSED), ACCENTED),
        (mix_spellings(ACCENTED, NO_BREAK), NO_BREAK),
        (ACCENTED[CLASSES], np.char.replace(ACCENTED, " ", "  ")),
        (PADDED[CLASSES], UNPADDED),
        (UNPADDED[CLASSES], PADDED),
    ],
)
def test_equivalent_spellings_are_one_class(shell, labels, predicted_classes):
    save_table("a.csv", {"y": labels, "m": predicted_classes[PREDICTED]})
    assert shell.values("a.csv", metric="accuracy") == {"m": ACCURACY}


@pytest.mark.parametrize("spellings", [(ANIMALS, np.char.title(ANIMALS)), (PADDED, UNPADDED)])
def test_similar_labels_are_distinct_only_if_a_model_distinguishes_them(shell, spellings):
    labels = mix_spellings(*spellings)
    for predictions in (spellings[0][PREDICTED], np.where(Y, *(s[CLASSES] for s in spellings))):
        assert "may be one class" in shell.error(
            save_table("a.csv", {"y": labels, "m": predictions})
        )
    save_table("a.csv", {"y": labels, "m": np.where(ROW < 3, spellings[0][CLASSES], labels)})
    expected = np.mean(pd.read_csv("a.csv", dtype=str).eval("y == m"))
    assert shell.values("a.csv", metric="accuracy") == {"m": expected}


def test_group_in_two_normal_forms_is_one_group(shell):
    save_table("a.csv", {"y": Y, "a": A[:, 1], "g": mix_spellings(ACCENTED, DECOMPOSED)})
    records = shell.json("a.csv", "--by", "g", "--metric", "accuracy")["metrics"]
    assert [record["group"] for record in records[1:]] == sorted(ACCENTED)


def test_percentages_mixed_with_larger_numbers_are_rejected(shell):
    error = shell.error(shell.write("a.csv", "y,s\n0,10\n1,90%\n0,20\n1,80%\n"))
    assert "no percent sign, unlike other cells of the column: '10'" in error
    assert shell.values(shell.write("a.csv", "y,s\n0,0\n1,190%\n0,0.2\n1,80%\n")) == {"s": 1}


@pytest.mark.parametrize("value", [AGE, "n/k"])
def test_error_about_feature_advises_score_first(shell, value):
    is_filled = ROW % 8 == 1
    feature = np.where(is_filled, AGE, np.nan) if value is AGE else np.where(is_filled, value, AGE)
    error = shell.error(save_table("a.csv", {"y": Y, "a": A[:, 1], "age": feature}))
    assert error.index("--score") == error.index("--")
    assert "row of units" not in error
    assert "--score" in shell.error("a.csv", "--drop-missing")
    assert shell.values("a.csv", "--score", "a") == {"a": AREAS[0]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("kind", ["an object", "a list"])
def test_nested_label_is_rejected(shell, name, kind):
    labels = [{"text": word} if kind == "an object" else [word, "x"] for word in ANIMALS[CLASSES]]
    error = shell.error(save_table(name, {"y": labels, "m": labels}))
    assert f"is {kind}" in error
    assert "--label" in error


GATE = ["--baseline", "prod", "--fail-if-worse"]
MODELS = {"y": Y, "prod": B[:, 1], "better": A[:, 1]}


@pytest.mark.parametrize(
    "columns",
    [
        {"discount": "none"},
        {"workclass": "?"},
        {"notes": np.nan},
        {"tokens": [json.dumps([1] * (row % 3 + 2)) for row in ROW]},
        {"model": "resnet", "prediction_time": "2026-01-02 10:00", "release": "1.20.3"},
        {"better_label": np.array(["LABEL_0", "LABEL_1"])[A.argmax(axis=1)]},
        {"correct": A.argmax(axis=1) == Y},
    ],
    ids=", ".join,
)
def test_metadata_column_does_not_stop_gate(shell, columns):
    assert shell.json(save_table("a.csv", MODELS | columns), *GATE)["passed"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", "None"),
        ("x", np.inf),
        ("x", "#DIV/0!"),
        ("x", "TimeoutError: no reply"),
        ("x", np.where(ROW < 50, "unavailable", A[:, 1])),
        ("x", [f"tensor({score:.4f})" for score in A[:, 1]]),
        ("x", [f"[{score:.4f}]" for score in A[:, 1]]),
        ("x", [json.dumps([score / 2, score / 2, 1 - score]) for score in A[:, 1]]),
        ("new", "none"),
        ("new", ROW),
        ("bert_pred", np.array(["LABEL_0", "LABEL_1"])[Y]),
        ("bert_correct", IS_CORRECT),
    ],
)
def test_gate_does_not_skip_broken_candidate(shell, name, values):
    error = shell.error(save_table("a.csv", MODELS | {name: values}), *GATE)
    assert repr(name) in error
    assert "--score" in error


def test_gate_does_not_skip_empty_candidate_in_file_that_gives_labels(shell):
    scores = {"broken": np.nan, "prod": B[:, 1], "better": A[:, 1]}
    files = [save_table(f"{name}.csv", {"id": IDS, "y": Y, "p": p}) for name, p in scores.items()]
    assert "'broken:p' (empty)" in shell.error(*files, "--id", "id", *GATE)
