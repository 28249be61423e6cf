"""A column's role is inferred from its name and values. An ambiguous role is an error."""

import numpy as np
import pytest

import gpumetrics as gm
from tests.cli.predictions import AGE, AREAS, IDS, ROWS, A, B, Y, compute_auc, save_table
from tests.samples import softmax

SCORE, PREDICTED, OTHER_PREDICTED = A[:, 1], A.argmax(axis=1), B.argmax(axis=1)
ANIMALS = np.array(["cat", "dog", "eel"])
MULTICLASS_LABELS = np.arange(ROWS) % 3
MULTICLASS_SCORES = softmax(np.random.default_rng(2).normal(np.eye(3)[MULTICLASS_LABELS]))


@pytest.fixture
def save_with_truth(shell):
    def save_files(columns, truth=None):
        save_table("truth.csv", {"id": IDS, "y": Y} | (truth or {}))
        reversed_columns = {name: column[::-1] for name, column in ({"id": IDS} | columns).items()}
        return [save_table("a.csv", reversed_columns), "--truth", "truth.csv", "--id", "id"]

    return save_files


@pytest.mark.parametrize("copy", [Y, Y == 1, Y * 1.0, PREDICTED])
def test_label_column_beside_scores_is_not_model(shell, save_with_truth, copy):
    assert shell.values(*save_with_truth({"y": copy, "score": SCORE})) == {"a": AREAS[0]}


def test_column_named_like_label_may_hold_predictions(shell, save_with_truth):
    assert shell.values(*save_with_truth({"y": OTHER_PREDICTED, "age": AGE})) == {
        "a": compute_auc(OTHER_PREDICTED)
    }
    assert shell.values(*save_with_truth({"y": Y})) == {"a": 1}
    assert shell.values(*save_with_truth({"y": Y, "pred": OTHER_PREDICTED})) == {
        "a": compute_auc(OTHER_PREDICTED)
    }


def test_stale_label_copy_is_rejected(shell, save_with_truth):
    arguments = save_with_truth({"y": Y ^ (np.arange(ROWS) == 7), "score": SCORE})
    assert "an old copy" in shell.error(*arguments)
    assert shell.values(*arguments, "--score", "score") == {"a": AREAS[0]}


def test_column_equal_to_truth_column_is_skipped(shell, save_with_truth):
    arguments = save_with_truth(
        {"net": SCORE, "share": B[:, 0]}, {"net": B[:, 1], "share": B[:, 0]}
    )
    assert shell.values(*arguments) == {"a": AREAS[0]}


@pytest.mark.parametrize(
    "copy",
    [{"again": ANIMALS[Y]}, {"target": Y * 5 + 5}, {"code": Y}, {"is_cat": 1 - Y, "is_dog": Y}],
)
def test_renamed_label_copy_is_skipped(shell, copy):
    save_table("a.csv", {"y": ANIMALS[Y], **copy, "a": SCORE})
    assert shell.values("a.csv", "--positive", "dog") == {"a": AREAS[0]}


def test_column_name_distinguishes_label_copy_from_perfect_model(shell):
    assert "--score" in shell.error(save_table("a.csv", {"y": Y, "svm": Y, "knn": OTHER_PREDICTED}))
    assert shell.values(save_table("a.csv", {"y": Y, "label": Y, "knn": OTHER_PREDICTED})) == {
        "knn": compute_auc(OTHER_PREDICTED)
    }
    assert shell.values(save_table("a.csv", {"y": Y, "pred": Y, "age": AGE}))["pred"] == 1


@pytest.mark.parametrize(
    "columns",
    [
        {"pred": OTHER_PREDICTED, "age": AGE},
        {"rule": AGE > 30, "age": AGE},
        {"rule": OTHER_PREDICTED, "net": SCORE},
        {"always": Y * 0, "net": SCORE},
        {"deepID": SCORE, "cluster": B[:, 1]},
        {"pred_id": OTHER_PREDICTED, "net": SCORE},
        {"votes": SCORE.argsort().argsort(), "net": B[:, 1]},
        {"frailty_index": (SCORE * 9).astype(int), "net": B[:, 1]},
    ],
    ids=", ".join,
)
def test_every_model_column_is_detected(shell, columns):
    expected = {name: compute_auc(column) for name, column in columns.items()}
    assert shell.values(save_table("a.csv", {"y": Y, **columns})) == expected


def test_sorted_integer_scores_are_detected_as_model(shell):
    votes = SCORE.argsort().argsort() * 2 // 3
    order = votes.argsort()
    save_table("a.csv", {"n": range(ROWS), "y": Y[order], "votes": votes[order], "age": AGE})
    assert shell.values("a.csv") == {
        "votes": compute_auc(votes),
        "age": gm.roc_auc_score(Y[order], AGE),
    }


def test_ids_are_skipped_in_file_sorted_by_label(shell):
    order = Y.argsort()
    save_table("a.csv", {"patient": np.arange(ROWS) * 3, "y": Y[order], "a": SCORE[order]})
    assert shell.values("a.csv") == {"a": AREAS[0]}


def test_weight_column_is_ambiguous_without_other_probabilities(shell):
    save_table("a.csv", {"y": Y, "weight": SCORE, "age": AGE})
    assert "--score, or the weights with --weight" in shell.error("a.csv")
    assert shell.values("a.csv", "--score", "weight") == {"weight": AREAS[0]}
    assert shell.values(save_table("a.csv", {"y": Y, "weight": B[:, 1], "a": SCORE})) == {
        "a": AREAS[0]
    }


@pytest.mark.parametrize("template", ["tensor({:.4f})", "1,00{:.2f}", "1\u202f00{:.2f}"])
def test_unparsable_score_column_is_rejected(shell, template):
    save_table("a.csv", {"y": Y, "a": SCORE, "b_score": list(map(template.format, B[:, 1]))})
    assert "column 'b_score'" in shell.error("a.csv")
    assert shell.values("a.csv", "--score", "a") == {"a": AREAS[0]}


def test_feature_that_shares_categories_with_labels_is_skipped(shell):
    categories = np.array(["No", "Yes", "No phone"])
    save_table("a.csv", {"y": categories[Y], "lines": categories[MULTICLASS_LABELS], "a": SCORE})
    assert shell.values("a.csv") == {"a": AREAS[0]}


def test_predicted_labels_that_differ_from_argmax_are_separate_model(shell):
    scores = dict(zip(ANIMALS, MULTICLASS_SCORES.T, strict=True))
    predicted, other_predicted = (
        ANIMALS[MULTICLASS_SCORES.argmax(axis=1)],
        ANIMALS[MULTICLASS_LABELS * Y],
    )
    save_table(
        "net.csv",
        {"y": ANIMALS[MULTICLASS_LABELS], "pred": predicted, "rule": other_predicted, **scores},
    )
    assert shell.values("net.csv", metric="accuracy") == {
        "net": gm.accuracy_score(ANIMALS[MULTICLASS_LABELS], predicted),
        "rule": gm.accuracy_score(ANIMALS[MULTICLASS_LABELS], other_predicted),
    }


def test_weak_model_is_detected_in_small_sample_of_many_classes(shell):
    y_true = np.arange(ROWS) * 7
    weak, strong = (
        np.where(np.arange(ROWS) < correct_count, y_true, 1) for correct_count in (15, 45)
    )
    save_table("a.csv", {"y": y_true, "alexnet": weak, "resnet": strong})
    assert shell.values("a.csv", metric="accuracy") == {"resnet": 0.75, "alexnet": 0.25}


def test_predictions_of_unknown_class_are_ambiguous(shell):
    scores = dict(zip(ANIMALS, MULTICLASS_SCORES.T, strict=True))
    save_table(
        "net.csv",
        {
            "y": ANIMALS[MULTICLASS_LABELS],
            "llm": [*ANIMALS[MULTICLASS_LABELS][:45], *["fox"] * 15],
            **scores,
        },
    )
    assert "'llm' in net.csv may be a model" in shell.error("net.csv")
    assert shell.values("net.csv", "--score", "llm", metric="accuracy") == {"llm": 0.75}


def test_class_scores_without_class_names_are_rejected(shell):
    named = dict(zip(ANIMALS, MULTICLASS_SCORES.T, strict=True))
    numbered = {f"b_{index}": column for index, column in enumerate(MULTICLASS_SCORES.T)}
    assert "sum to 1" in shell.error(
        save_table("a.csv", {"y": ANIMALS[MULTICLASS_LABELS], **named, **numbered})
    )


@pytest.mark.parametrize(
    ("label", "score"),
    [
        ("prediction_label", "prediction_score"),
        ("label", "score"),
        ("predicted", "prediction"),
        ("bert", "bert_conf"),
    ],
)
@pytest.mark.parametrize("threshold", [0.5, 0.3])
@pytest.mark.parametrize("is_selected", [False, True])
def test_confidence_column_is_converted_to_positive_score(
    shell, label, score, threshold, is_selected
):
    is_dog = threshold <= SCORE
    confidence = np.where(is_dog, SCORE, 1 - SCORE)
    save_table("a.csv", {"y": ANIMALS[Y], label: ANIMALS[is_dog * 1], score: confidence})
    arguments = ["a.csv", "--positive", "dog", *["--score", score] * is_selected]
    assert shell.values(*arguments) == {score: AREAS[0]}
    assert shell.values(*arguments, metric="accuracy") == {score: np.mean(PREDICTED == Y)}
    assert "is read as the confidence" in shell.json(*arguments)["notes"][0]


def test_confidence_pairs_with_column_named_like_label(shell, save_with_truth):
    assert shell.values(*save_with_truth({"y": PREDICTED, "score": A.max(axis=1)})) == {
        "a": AREAS[0]
    }


def test_confidence_of_one_half_keeps_predicted_label(shell):
    shell.write("a.csv", "y,pred,conf\n0,0,0.5\n1,1,0.5\n0,0,0.9\n1,1,0.8\n")
    assert shell.values("a.csv", metric="accuracy") == {"conf": 1}


@pytest.mark.parametrize(
    "labels", [{"label": np.array(["LABEL_0", "LABEL_1"])[PREDICTED]}, {"answer": PREDICTED}]
)
def test_ambiguous_confidence_column_is_rejected(shell, labels):
    save_table("a.csv", {"y": Y, **labels, "score": A.max(axis=1)})
    assert "may be the confidence" in shell.error("a.csv")
    assert shell.values("a.csv", "--score", "score") == {"score": compute_auc(A.max(axis=1))}


def test_high_scores_are_not_read_as_confidence(shell):
    high = 0.5 + SCORE / 2
    assert shell.values(save_table("a.csv", {"y": Y, "pred": PREDICTED, "p": high})) == {
        "p": AREAS[0]
    }
    assert shell.values(save_table("a.csv", {"y": Y, "label": Y, "p": high})) == {"p": AREAS[0]}


@pytest.mark.parametrize(
    "columns",
    [{"pred": ANIMALS[PREDICTED], "p": A[:, 0]}, {"P(cat)": A[:, 0]}, {"not_dog": A[:, 0]}],
)
def test_score_of_negative_class_is_rejected(shell, columns):
    save_table("a.csv", {"y": ANIMALS[Y], **columns})
    assert "rank backwards. Pass --positive cat" in shell.error("a.csv", "--positive", "dog")
    assert list(shell.values("a.csv", "--positive", "cat").values()) == [pytest.approx(AREAS[0])]


@pytest.mark.parametrize("scale", [lambda p: p, lambda p: np.log(p / (1 - p))])
def test_two_models_named_like_classes_are_ambiguous(shell, scale):
    first, second = scale(SCORE), scale(B[:, 1])
    save_table("a.csv", {"y": np.array(["A", "B"])[Y], "model_a": first, "model_b": second})
    arguments = ["a.csv", "--positive", "B"]
    assert "may be two models" in shell.error(*arguments)
    both = shell.values(*arguments, "--score", "model_a", "--score", "model_b")
    assert both == {"model_a": AREAS[0], "model_b": AREAS[1]}
    assert shell.values(*arguments, "--score", "model") == {"model": compute_auc(second - first)}


def test_logits_named_after_classes_form_one_model(shell):
    save_table("a.csv", {"y": ANIMALS[Y], "net_cat": np.log(A[:, 0]), "net_dog": np.log(SCORE)})
    assert shell.values("a.csv", "--positive", "dog") == {"net": AREAS[0]}


def test_mostly_missing_class_scores_form_one_model(shell):
    scores = np.where(np.arange(ROWS)[:, None] < 40, np.nan, A)
    save_table("a.csv", {"y": Y, "p_0": scores[:, 0], "p_1": scores[:, 1]})
    losses = shell.values("a.csv", "--drop-missing", metric="log_loss")
    assert losses == {"p": pytest.approx(gm.log_loss(Y[40:], A[40:]))}


def test_na_is_class_only_if_model_predicts_it(shell):
    text = "y,m\n" + "cat,cat\ndog,dog\neel,dog\n" * 2
    assert "is missing: 'NA'" in shell.error(shell.write("a.csv", text + "NA,cat\n"))
    assert shell.json("a.csv", "--drop-missing")["rows"] == 6
    assert shell.json(shell.write("a.csv", text + "None,None\n"))["rows"] == 7


@pytest.mark.parametrize("option", ["--weight", "--by", "--cluster"])
def test_role_column_must_agree_across_files(shell, save_with_truth, option):
    arguments = save_with_truth({"p": SCORE, "w": AGE})
    save_table("b.csv", {"id": IDS, "p": B[:, 1], "w": AGE})
    assert list(shell.values("b.csv", *arguments, option, "w")) == ["a", "b"]
    save_table("b.csv", {"id": IDS, "p": B[:, 1], "w": AGE[::-1]})
    assert "'w' differs between b.csv and a.csv" in shell.error("b.csv", *arguments, option, "w")


def test_integer_weights_are_compared_by_value_across_files(shell):
    save_table("truth.csv", {"id": IDS, "y": Y})
    save_table("a.parquet", {"id": IDS, "p": SCORE, "w": 1 + 9 * Y})
    save_table("b.parquet", {"id": IDS, "p": SCORE, "w": 1.0 + 9 * Y})
    arguments = ["a.parquet", "b.parquet", "--truth", "truth.csv", "--id", "id", "--weight", "w"]
    expected = pytest.approx(np.average(PREDICTED == Y, weights=1 + 9 * Y))
    assert shell.values(*arguments, metric="accuracy") == {"a": expected, "b": expected}
    save_table("b.parquet", {"id": IDS, "p": SCORE, "w": 10 - 9 * Y})
    assert "'w' differs between a.parquet and b.parquet" in shell.error(*arguments)


def test_probabilities_are_not_read_as_logits(shell):
    error = shell.error(save_table("a.csv", {"y": Y, "p": SCORE}), "--logits")
    assert "Leave --logits out" in error
    assert "from_logits" not in error
    save_table("a.csv", {"y": Y, "p_0": A[:, 0], "p_1": SCORE})
    losses = shell.values("a.csv", "--logits", metric="log_loss")
    assert losses == {"p": pytest.approx(gm.log_loss(Y, A))}
    assert "taken for logits" not in shell.remarks


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("dtype", [int, float, bool])
def test_rule_beside_logits_is_scored_as_labels(shell, name, dtype):
    save_table(
        name, {"y": Y, "net": np.log(SCORE / (1 - SCORE)), "rule": OTHER_PREDICTED.astype(dtype)}
    )
    assert shell.values(name, "--logits", metric="accuracy") == {
        "net": np.mean(PREDICTED == Y),
        "rule": np.mean(OTHER_PREDICTED == Y),
    }
