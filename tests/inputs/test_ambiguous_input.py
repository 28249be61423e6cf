"""Ambiguous input is resolved from the data or rejected, by every executor."""

import pickle

import numpy as np
import pytest

import gpumetrics as gm
from tests.samples import softmax

rng = np.random.default_rng(0)
BINARY, MULTICLASS = rng.integers(0, 2, 200), rng.integers(0, 3, 200)
TWO_LOGITS, PROBABILITIES = (
    rng.normal(3 * np.eye(2)[BINARY]),
    softmax(rng.normal(3 * np.eye(3)[MULTICLASS])),
)


@pytest.fixture
def dd(pd):
    return pytest.importorskip("dask.dataframe")


def test_probability_like_threshold_on_two_logits_raises():
    for options in ({"threshold": 0.5}, {"metrics": "f1@threshold=0.5"}):
        with pytest.raises(ValueError, match="could be a probability"):
            gm.evaluate(BINARY, TWO_LOGITS, **options)
    recall = (TWO_LOGITS[:, 1] - TWO_LOGITS[:, 0] >= 2)[BINARY == 1].mean()
    assert gm.evaluate(BINARY, TWO_LOGITS, threshold=2)["recall"] == recall


@pytest.mark.parametrize("metrics", ["accuracy", ["f1_macro", "mcc"]])
def test_symmetric_metrics_do_not_require_pos_label(metrics):
    class_names, expected = np.array(["cat", "dog"]), dict(gm.evaluate(BINARY, TWO_LOGITS, metrics))
    for predictions in (TWO_LOGITS, class_names[TWO_LOGITS.argmax(axis=1)]):
        evaluator = gm.Evaluator(metrics)
        evaluator.update(class_names[BINARY], predictions)
        for result in (gm.evaluate(class_names[BINARY], predictions, metrics), evaluator.compute()):
            assert dict(result) == pytest.approx(expected)
        with pytest.raises(ValueError, match="pos_label"):
            gm.evaluate(class_names[BINARY], predictions, "f1")
    with pytest.raises(ValueError, match="pos_label"):
        gm.evaluate(BINARY + 2, MULTICLASS, metrics)


@pytest.mark.parametrize(
    ("classes", "names", "options"),
    [
        (["a", "b", "c"], ["c", "b", "a"], {"labels": ["a", "b", "c"]}),
        (["neg", "neu", "pos"], ["positive", "neutral", "negative"], {}),
        (["N", "Y"], ["p_yes", "p_no"], {"pos_label": "Y"}),
        ([0, 1], ["fraud", "not_fraud"], {}),
    ],
)
def test_column_names_that_contradict_class_order_raise(pd, classes, names, options):
    class_indices, scores = (
        (MULTICLASS, PROBABILITIES) if len(classes) == 3 else (BINARY, softmax(TWO_LOGITS))
    )
    y_true, frame = np.array(classes)[class_indices], pd.DataFrame(scores[:, ::-1], columns=names)
    with pytest.raises(ValueError, match="labels"):
        gm.evaluate(y_true, frame, **options)
    assert gm.evaluate(y_true, frame[names[::-1]], **options)["accuracy"] > 0.9


def test_columns_in_natural_sort_order_raise():
    class_indices = np.arange(120) % 12
    y_true = np.char.add("class_", class_indices.astype(str))
    with pytest.raises(ValueError, match="fit y_true better as 'class_0', 'class_1', 'class_2'"):
        gm.evaluate(y_true, np.eye(12)[class_indices])
    in_sorted_order = np.eye(12)[np.unique(y_true, return_inverse=True)[1]]
    assert gm.evaluate(y_true, in_sorted_order)["accuracy"] == 1


@pytest.mark.parametrize("padding_label", [-2, -1000])
def test_single_negative_label_raises_as_padding(padding_label):
    y_true, predicted = [0, 1, padding_label, 0, 1] * 20, [0, 1, 2, 0, 1] * 20
    for predictions in (np.eye(3)[predicted], predicted):
        with pytest.raises(ValueError, match="padding"):
            gm.evaluate(y_true, predictions)


def test_notes_name_averages_that_include_class_without_support():
    result = gm.evaluate([1, 1, 1], [0.2, 0.7, 0.9], ["precision_macro", "recall_macro"])
    assert list(result.values()) == pytest.approx([0.5, 2 / 3])
    assert "precision_macro include" in result.notes[0]
    assert "recall_macro leave out" in result.notes[1]


def test_dask_rows_after_set_index_pair_only_by_a_unique_key(pd, dd):
    frame = pd.DataFrame({"id": rng.permutation(200), "day": MULTICLASS, "y": BINARY})
    frame["s"] = TWO_LOGITS[:, 1]
    by_id, by_day = (dd.from_pandas(frame, 4).set_index(key) for key in ("id", "day"))
    area = gm.roc_auc_score(BINARY, frame["s"])
    assert gm.evaluate(by_day["y"], by_day["s"])["roc_auc"] == area
    assert gm.evaluate(by_id["y"].compute(), by_id["s"])["roc_auc"] == area
    with pytest.raises(ValueError, match="a key that repeats"):
        gm.evaluate(by_day["y"].compute(), by_day["s"])


@pytest.mark.parametrize("argument", ["sample_weight", "by"])
def test_dask_checks_the_order_of_every_argument(pd, dd, argument):
    frame = pd.DataFrame({"y": BINARY, "s": TWO_LOGITS[:, 1], "other": MULTICLASS + 1})
    lazy, shuffled = dd.from_pandas(frame, 4), frame["other"].sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match=f"{argument} hold the same values in different orders"):
        gm.compare(lazy["y"], {"s": lazy["s"]}, **{argument: shuffled})
    with pytest.raises(ValueError, match="only evaluate and compare"):
        gm.roc_auc_score(lazy["y"], lazy["s"], backend="auto")


def test_many_predicted_classes_are_accepted_when_rows_are_sorted_by_class():
    da = pytest.importorskip("dask.array")
    y_true, y_pred = np.append([0] * 5000, range(5000)), np.tile(range(5000), 2)
    evaluator = gm.Evaluator("accuracy")
    for rows in (slice(5000), slice(5000, None)):
        evaluator.update(y_true[rows], y_pred[rows])
        pickled = pickle.dumps(evaluator)  # This reduces the batch.
    on_dask = gm.evaluate(y_true, da.from_array(y_pred, 5000), "accuracy")
    assert pickle.loads(pickled).compute()["accuracy"] == on_dask["accuracy"] == 0.5001


def test_result_does_not_share_state_with_evaluator():
    evaluator = gm.Evaluator("accuracy")
    evaluator.update([0, 1, 2], np.eye(3))
    evaluator.compute().confusion_matrix[:] = 0
    assert evaluator.compute().confusion_matrix.tolist() == np.eye(3).tolist()


def test_evaluator_rejects_invalid_batch_at_update():
    with pytest.raises(ValueError, match="roc_auc does not apply"):
        gm.Evaluator("roc_auc").update(["a", "b"], rng.normal(size=(2, 5)))
    (evaluator := gm.Evaluator()).update(["a"], ["a"])
    with pytest.raises(ValueError, match="first text, then bytes"):
        evaluator.update([b"a"], [b"a"])
