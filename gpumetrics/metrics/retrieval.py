"""Retrieval metrics, which are averaged over the queries that have a relevant row."""

from dataclasses import replace

import numpy as np

from gpumetrics.inputs.task_inference import Task
from gpumetrics.metrics.registry import METRIC_REGISTRY, MetricDefinition, Ratio, register_options
from gpumetrics.statistics.retrieval import (
    AveragePrecisionStatistic,
    HitRateStatistic,
    NdcgStatistic,
    QueryMeanStatistic,
    QuerySums,
    ReciprocalRankStatistic,
)


def compute_query_mean(sums: QuerySums) -> Ratio:
    return Ratio(sums.weighted_values, sums.weights)


def _build_excluded_queries_note(task: Task, sums: QuerySums) -> str | None:
    weights = sums.by_query[1]
    if not (excluded_count := len(weights) - np.count_nonzero(weights)):
        return None
    return (
        f"Means over queries leave out {excluded_count:,} of {len(weights):,}, which have no "
        "relevant row or no weight."
    )


def build_query_metric(name: str, title: str, statistic: QueryMeanStatistic) -> MetricDefinition:
    undefined_reason = "no query has a relevant row"
    return MetricDefinition(
        name,
        title,
        (statistic,),
        compute_query_mean,
        undefined_reason=undefined_reason,
        build_note=_build_excluded_queries_note,
    )


METRIC_REGISTRY["ndcg"] = build_query_metric("ndcg", "NDCG", NdcgStatistic())
METRIC_REGISTRY["mrr"] = build_query_metric("mrr", "MRR", ReciprocalRankStatistic())
METRIC_REGISTRY["map"] = build_query_metric("map", "MAP", AveragePrecisionStatistic())
METRIC_REGISTRY["hit_rate"] = replace(
    build_query_metric("hit_rate", "hit rate", HitRateStatistic()), needs_options=True
)


@register_options("ndcg", "mrr", "hit_rate", example="10")
def apply_cutoff(metric: MetricDefinition, count: int) -> MetricDefinition:
    (statistic,) = metric.statistics
    assert isinstance(statistic, QueryMeanStatistic)
    truncated = replace(statistic, cutoff=count)
    return replace(metric, title=f"{metric.title}@{count}", statistics=(truncated,))
