"""Large decimals and zoned timestamps, which conversion to float or UTC would merge or rename."""

from decimal import Decimal

import numpy as np
import pytest

import gpumetrics as gm

Y_TRUE, Y_SCORE = [0, 1, 0, 1], [0.1, 0.2, 0.4, 0.3]
DECIMAL_COLUMNS = {
    "list": list,
    "polars": lambda values: pytest.importorskip("polars").Series(values),
    "arrow": lambda values: pytest.importorskip("pyarrow").array(values),
}
every_column = pytest.mark.parametrize("column", DECIMAL_COLUMNS.values(), ids=DECIMAL_COLUMNS)


def compute_group_aucs(by):
    table = gm.compare(Y_TRUE, {"model": Y_SCORE}, "roc_auc", by=by).metrics
    return dict(zip(table["group"][1:], table["value"][1:], strict=True))


@every_column
@pytest.mark.parametrize("first", [2**53, -(2**60), 2**63, 10**30])
def test_decimal_ids_stay_distinct(backend, column, first):
    ids = column([Decimal(first + step) for step in (0, 0, 1, 1)])
    assert compute_group_aucs(ids) == {first: 1, first + 1: 0}


@every_column
def test_decimal_labels_stay_distinct(backend, column):
    classes = [7, 2**63, 2**63 + 1]
    y_true, y_pred = (column(list(map(Decimal, c))) for c in (classes, [7, 2**63, 2**63]))
    result = gm.evaluate(y_true, y_pred)
    assert (result["accuracy"], result.classes) == (2 / 3, classes)


def test_decimals_past_64_bits_may_be_weights_but_not_labels():
    wide = [Decimal(10**30 + step) for step in range(4)]
    assert gm.roc_auc_score(Y_TRUE, Y_SCORE, sample_weight=wide) == 0.5
    with pytest.raises(ValueError, match="too far for 64 bits"):
        gm.accuracy_score(wide, wide)


@pytest.mark.parametrize("library", ["pandas", "index", "polars"])
def test_zoned_date_is_named_by_local_date(backend, pd, library):
    days = pd.Series(pd.to_datetime(["2025-03-01"] * 2 + ["2025-03-02"] * 2))
    by = days.dt.tz_localize("Asia/Tokyo")
    if library != "pandas":
        by = pd.Index(by) if library == "index" else pytest.importorskip(library).from_pandas(by)
    assert compute_group_aucs(by) == {"2025-03-01": 1, "2025-03-02": 0}
    names, _ = gm.grouped_roc_auc_score(Y_TRUE, Y_SCORE, by, average=None)
    assert np.array_equal(names, days.unique())


def test_repeated_daylight_saving_hour_forms_two_groups(pd):
    hours = pd.to_datetime(["2025-10-26 00:30"] * 2 + ["2025-10-26 01:30"] * 2, utc=True)
    groups = compute_group_aucs(hours.tz_convert("Europe/Berlin"))
    assert groups == {"2025-10-26T00:30Z": 1, "2025-10-26T01:30Z": 0}
