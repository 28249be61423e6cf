"""Every container gives the result of the equivalent NumPy array, or the same error."""

from decimal import Decimal

import numpy as np
import pytest

import gpumetrics as gm

Y_TRUE, Y_SCORE, WEIGHTS = [0, 0, 1, 1, 0], [0.125, 0.5, 0.25, 0.75, 0.25], [1, 2, 1, 3, 1]
TEXT_LABELS = ["no", "no", "yes", "yes", "no"]


def import_library(name):
    return pytest.importorskip(name)


NUMBER_CONTAINERS = {
    "tuple": tuple,
    "column vector": lambda values: np.array(values)[:, None],
    "big-endian": lambda values: np.array(values, ">f8"),
    "unaligned": lambda values: np.frombuffer(b"." + np.float64(values).tobytes(), offset=1),
    "object": lambda values: np.array(values, object),
    "decimal": lambda values: list(map(Decimal, values)),
    "masked": np.ma.array,
    "pandas": lambda values: import_library("pandas").Series(values),
    "pandas frame": lambda values: import_library("pandas").DataFrame({"x": values}),
    "pandas nullable": lambda values: import_library("pandas").Series(values).convert_dtypes(),
    "pandas categorical": lambda values: import_library("pandas").Series(values, dtype="category"),
    "polars": lambda values: import_library("polars").Series(values),
    "arrow": lambda values: import_library("pyarrow").array(values),
    "arrow chunks": lambda values: import_library("pyarrow").chunked_array(
        [values[:2], values[2:]]
    ),
    "torch": lambda values: import_library("torch").tensor(values).float().requires_grad_(),
    "torch bfloat16": lambda values: import_library("torch").tensor(values).bfloat16(),
    "bfloat16": lambda values: np.array(values, import_library("ml_dtypes").bfloat16),
}
TEXT_CONTAINERS = {
    "list": list,
    "object": lambda values: np.array(values, object),
    "pandas": lambda values: import_library("pandas").Series(values),
    "pandas string": lambda values: import_library("pandas").Series(values, dtype="string"),
    "pandas categorical": lambda values: import_library("pandas").Categorical(
        values, ["yes", "unused", "no"]
    ),
    "polars": lambda values: import_library("polars").Series(values),
    "polars categorical": lambda values: (pl := import_library("polars")).Series(
        values, dtype=pl.Categorical
    ),
    "polars enum": lambda values: (pl := import_library("polars")).Series(
        values, dtype=pl.Enum(["yes", "?", "no"])
    ),
    "arrow chunks": lambda values: import_library("pyarrow").chunked_array(
        [values[:2], values[2:]]
    ),
    "arrow dictionary": lambda values: import_library("pyarrow").array(values).dictionary_encode(),
}


@pytest.mark.parametrize("container", NUMBER_CONTAINERS)
def test_numeric_container_gives_expected_auc(backend, container):
    y_true, y_score, weights = map(NUMBER_CONTAINERS[container], (Y_TRUE, Y_SCORE, WEIGHTS))
    assert gm.roc_auc_score(y_true, y_score, sample_weight=weights) == 13.5 / 16


@pytest.mark.parametrize("container", TEXT_CONTAINERS)
def test_text_container_is_read_and_rejects_missing_values(backend, container):
    create_container = TEXT_CONTAINERS[container]
    assert gm.confusion_matrix(
        create_container(TEXT_LABELS), create_container(["yes"] * 5)
    ).tolist() == [[0, 3], [0, 2]]
    with pytest.raises(ValueError, match="y_true has a missing value at row 2"):
        gm.roc_auc_score(create_container(["no", "yes", None, "no", None]), Y_SCORE)


@pytest.mark.parametrize("dtype", ["U", "S", "T"])
def test_rare_string_class_is_not_lost_by_sampling(backend, dtype):
    y_true = np.array(["b"] * 20_001 + ["a"] + ["b"] * 9, dtype)
    assert gm.confusion_matrix(y_true, y_true).tolist() == [[1, 0], [0, 20_010]]


@pytest.mark.parametrize("container", ["tuple", "object", "pandas nullable", "polars", "arrow"])
def test_missing_score_raises(backend, container):
    with pytest.raises(ValueError, match=r"y_score has a missing value.* at row 1"):
        gm.roc_auc_score([0, 1, 0], NUMBER_CONTAINERS[container]([0.5, None, 0.25]))


@pytest.mark.parametrize(
    ("y_true", "y_score", "message"),
    [
        ([0, 1, 0, 1], [0.1, np.nan, 0.3, 0.8], r"y_score has a missing value \(NaN\) at row 1"),
        ([0, 1], np.float16([0, -np.inf]), r"y_score has an infinite value \(-inf\) at row 1"),
        ([0, np.nan], [1, 2], r"y_true has a missing value \(NaN\) at row 1"),
        (["a", np.nan], [1, 2], "y_true has a missing value at row 1"),
        ([0, 1], np.ma.array([1, 2], mask=[0, 1]), "y_score has a masked value at row 1"),
        ([0, 0.5], [1, 2], "y_true must hold class labels, but has the fraction 0.5 at row 1"),
        (np.float32([0, 1e-42]), [1, 2], "y_true must hold class labels"),
        ([0, "a"], [1, 2], "y_true mixes text and numbers: 'a' is at row 1"),
        ([0, 1], ["1", "2"], "y_score must hold numbers, but has text at row 0: '1'"),
        ([0, 1], [1j, 2], "y_score has dtype complex128"),
        ([0, 1], [[1], [2, 3]], "y_score cannot be read as one array"),
        ([0, 1], np.ones((2, 2, 2)), r"y_score must be a 1-D or 2-D array"),
        ([0, 1], 0.5, r"y_score must be a 1-D or 2-D array"),
        ([0, 1], None, r"y_score must be a 1-D or 2-D array"),
        ([0, 1, 1], [1, 2], "y_true has 3 rows, but y_score has 2"),
        ([], [], "y_true has no rows"),
        (np.broadcast_to(True, 2**32), [1], "One call takes up to 4,294,967,295"),
    ],
)
def test_invalid_input_raises(backend, y_true, y_score, message):
    with pytest.raises(ValueError, match=message):
        gm.roc_auc_score(y_true, y_score)


def test_error_locates_first_invalid_element_in_row_major_order(backend):
    scores = np.ones((3, 2), order="F")
    scores[2, 0] = scores[1, 1] = np.nan
    with pytest.raises(ValueError, match="at row 1, column 1"):
        gm.roc_auc_score(np.eye(3, 2), scores)
