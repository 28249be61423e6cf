"""Missing values and ordered categoricals in `by`."""

import datetime
import json

import numpy as np
import pytest

import gpumetrics as gm

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

Y_TRUE, Y_PRED = np.array([0, 1, 0, 1, 0, 1]), np.array([0, 1, 1, 0, 0, 0])
ACCURACIES = [0.5, 0, 1]  # of rows 4 and 5, rows 2 and 3, and rows 0 and 1
WIDE = 2**60


def create_column(missing, first, second):
    return [missing, missing, second, second, first, first]


TEXT, INTEGERS = create_column(None, "a", "nan"), create_column(None, WIDE, WIDE + 1)
FLOATS = create_column(np.nan, 0.5, 2)
DAYS = create_column(None, datetime.datetime(2024, 1, 1), datetime.datetime(2024, 1, 2))
DAY_NAMES = ["2024-01-01", "2024-01-02"]
COLUMNS = {
    "list": (TEXT, ["a", "nan"]),
    "NaN among text": (create_column(np.nan, "a", "b"), ["a", "b"]),
    "mixed markers": (np.array([None, pd.NA, 2, 2, 1, 1], object), [1, 2]),
    "floats": (np.array(FLOATS), [0.5, 2]),
    "masked": (np.ma.masked_equal(create_column(9, 1, 2), 9), [1, 2]),
    "dates": (np.array(DAYS, "M8[D]"), DAY_NAMES),
    "pandas text": (pd.Series(TEXT), ["a", "nan"]),
    "pandas categorical": (pd.Series(TEXT, dtype="category"), ["a", "nan"]),
    "pandas integers": (pd.Series(INTEGERS, dtype="Int64"), [WIDE, WIDE + 1]),
    "pandas booleans": (pd.array(create_column(None, False, True)), [False, True]),
    "pandas time zone": (pd.Series(DAYS).dt.tz_localize("Asia/Tokyo"), DAY_NAMES),
    "Polars text": (pl.Series(TEXT), ["a", "nan"]),
    "Polars integers": (pl.Series(INTEGERS), [WIDE, WIDE + 1]),
    "Polars floats": (pl.Series([None, *FLOATS[1:]], dtype=pl.Float64), [0.5, 2]),
    "Polars dates": (pl.Series(DAYS), DAY_NAMES),
    "Arrow dictionary": (pa.array(TEXT).dictionary_encode(), ["a", "nan"]),
    "Arrow integers": (pa.chunked_array([INTEGERS[:3], INTEGERS[3:]]), [WIDE, WIDE + 1]),
}
LEVELS = ["low", "unused", "medium", "high"]
GRADES = create_column("high", "low", "medium")
ORDERED = pd.Series(pd.Categorical(GRADES, LEVELS, ordered=True))
ORDERED_COLUMNS = {
    "pandas": ORDERED,
    "Polars": pl.Series(GRADES, dtype=pl.Enum(LEVELS)),
    "Arrow": pa.array(ORDERED),
    "Arrow in pandas": pd.Series(pd.arrays.ArrowExtensionArray(pa.array(ORDERED))),
}


def compute_group_accuracies(by, y_true=Y_TRUE, **options):
    table = gm.compare(y_true, {"model": Y_PRED}, "accuracy", by=by, **options).metrics
    return list(zip(table["group"][1:], table["value"][1:], strict=True))


@pytest.fixture
def dask_truth():
    """The first partition holds only the missing groups."""
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        yield pytest.importorskip("dask.array").from_array(Y_TRUE, ((2, 1, 3),))


@pytest.mark.parametrize(("by", "names"), COLUMNS.values(), ids=COLUMNS)
def test_missing_values_are_the_last_group(backend, by, names):
    assert compute_group_accuracies(by) == list(zip([*names, "(missing)"], ACCURACIES, strict=True))


@pytest.mark.parametrize("by", [by for by, _ in COLUMNS.values()], ids=COLUMNS)
def test_missing_groups_merge_across_partitions(dask_truth, by):
    assert compute_group_accuracies(by, dask_truth) == compute_group_accuracies(by)


def test_missing_group_on_gpu(cupy):
    assert compute_group_accuracies(cupy.asarray(FLOATS))[-1] == ("(missing)", 1)


def test_missing_group_is_a_query_of_group_roc_auc(dask_truth):
    arguments = {"models": {"model": Y_PRED}, "metrics": "group_roc_auc", "by": FLOATS}
    for y_true in (Y_TRUE, dask_truth):
        assert gm.compare(y_true, **arguments).metrics["value"].tolist() == [0.5]


def test_column_of_only_missing_values_is_one_group(backend):
    assert compute_group_accuracies([None] * 6) == [("(missing)", 0.5)]


def test_crossed_columns_keep_order_and_missing_values(dask_truth):
    by = pd.DataFrame({"grade": ORDERED.where(ORDERED != "medium"), "version": FLOATS})
    expected = [("low / 0.5", 0.5), ("high / (missing)", 1), ("(missing) / 2.0", 0)]
    assert compute_group_accuracies(by) == expected
    lazy_by = pytest.importorskip("dask.dataframe").from_pandas(by, npartitions=3)
    assert compute_group_accuracies(lazy_by, dask_truth) == expected


def test_missing_group_is_reported_beside_numbers():
    result = gm.compare(Y_TRUE, {"a": Y_PRED, "b": Y_TRUE}, "accuracy", by=INTEGERS, baseline="a")
    assert "(missing)" in result.to_text()
    assert "(missing)" in json.dumps(result.to_dict())


def test_reserved_name_raises_only_beside_missing_values():
    assert compute_group_accuracies(["(missing)"] * 6) == [("(missing)", 0.5)]
    with pytest.raises(ValueError, match=r"by has missing values and also .*\(missing\)"):
        compute_group_accuracies(create_column(None, "(missing)", "a"))


@pytest.mark.parametrize("argument", ["clusters", "folds", "queries"])
def test_other_arguments_may_be_missing_only_in_ignored_rows(backend, argument):
    options = {"metrics": "accuracy", "ignore_index": -1, argument: TEXT}
    with pytest.raises(ValueError, match=f"{argument} has a missing value at row 0"):
        gm.compare(Y_TRUE, Y_PRED, **options)
    with pytest.raises(ValueError, match=f"{argument} has a missing value at row 1"):
        gm.compare([-1, *Y_TRUE[1:]], Y_PRED, **options)
    assert gm.compare([-1, -1, *Y_TRUE[2:]], Y_PRED, **options).metrics["value"].tolist() == [0.25]


def test_ignored_rows_form_no_missing_group(backend):
    groups = compute_group_accuracies(TEXT, [-1, -1, *Y_TRUE[2:]], ignore_index=-1)
    assert groups == [("a", 0.5), ("nan", 0)]


@pytest.mark.parametrize("by", ORDERED_COLUMNS.values(), ids=ORDERED_COLUMNS)
def test_ordered_categorical_orders_the_groups(backend, dask_truth, by):
    expected = [("low", 0.5), ("medium", 0), ("high", 1)]
    assert compute_group_accuracies(by) == compute_group_accuracies(by, dask_truth) == expected
    assert compute_group_accuracies(by, [*Y_TRUE[:4], -1, -1], ignore_index=-1) == expected[1:]


def test_intervals_keep_their_order_and_unordered_categories_are_sorted():
    bins = pd.cut(pd.Series(create_column(150, 5, 20)), [0, 9, 100, 200])
    assert [value for _, value in compute_group_accuracies(bins)] == ACCURACIES
    names = [name for name, _ in compute_group_accuracies(ORDERED.cat.as_unordered())]
    assert names == ["high", "low", "medium"]
