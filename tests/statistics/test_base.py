"""The equality of statistics, and the sharing of one pass between them."""

import functools
import pickle

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.statistics.base import StatisticMap, deduplicate_statistics
from gpumetrics.statistics.confusion_counts import ConfusionCountsStatistic
from gpumetrics.statistics.loss_sums import CustomFunction, CustomSumStatistic, LossSumsStatistic
from gpumetrics.statistics.rank_sums import RankingSumsStatistic
from gpumetrics.statistics.retrieval import NdcgStatistic, ReciprocalRankStatistic


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (LossSumsStatistic(), LossSumsStatistic(with_log_loss=True)),
        (ConfusionCountsStatistic(), ConfusionCountsStatistic(support_only=True)),
        (RankingSumsStatistic(), RankingSumsStatistic(max_thresholds=100)),
    ],
)
def test_output_options_affect_equality_but_not_sharing(first, second):
    assert first != second
    assert first.sharing_key == second.sharing_key
    assert StatisticMap([(second, "value")])[first] == "value"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ConfusionCountsStatistic(), ConfusionCountsStatistic(0.3)),
        (NdcgStatistic(5), ReciprocalRankStatistic(5)),
    ],
)
def test_other_parameters_and_types_are_not_shared(first, second):
    assert first not in StatisticMap([(second, "value")])
    assert deduplicate_statistics([first, second]) == [first, second]


def test_deduplication_selects_the_union_of_outputs():
    statistics = [
        LossSumsStatistic(with_log_loss=True),
        ConfusionCountsStatistic(),
        LossSumsStatistic(with_bins=True),
    ]
    assert deduplicate_statistics(statistics) == [
        LossSumsStatistic(with_log_loss=True, with_bins=True),
        ConfusionCountsStatistic(),
    ]


def test_statistic_map_replaces_and_deletes_by_sharing_key():
    values = StatisticMap([(LossSumsStatistic(), 1)])
    values[LossSumsStatistic(with_bins=True)] = 2
    assert list(values.items()) == [(LossSumsStatistic(with_bins=True), 2)]
    del values[LossSumsStatistic()]
    assert not values


def test_custom_metrics_with_one_name_and_different_functions_are_unequal():
    assert CustomSumStatistic(CustomFunction("custom", np.add)) == CustomSumStatistic(
        CustomFunction("custom", np.add)
    )
    assert CustomSumStatistic(CustomFunction("custom", np.add)) != CustomSumStatistic(
        CustomFunction("custom", np.subtract)
    )
    assert gm.Metric.from_rows("custom", np.add) != gm.Metric.from_rows("custom", np.subtract)


def test_custom_statistic_finds_its_value_after_unpickling():
    statistic = CustomSumStatistic(CustomFunction("custom", functools.partial(np.add)))
    assert pickle.loads(pickle.dumps(StatisticMap([(statistic, "value")])))[statistic] == "value"
