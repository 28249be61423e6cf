"""The registration of metrics."""

from gpumetrics.metrics import registry
from gpumetrics.statistics.confusion_counts import ConfusionCountsStatistic


def test_metric_is_registered_under_its_name_argument(monkeypatch):
    monkeypatch.setattr(registry, "METRIC_REGISTRY", {})

    @registry.register_metric("hits", "TP", ConfusionCountsStatistic())
    def count_true_positives(counts):
        return counts.tp

    ((name, definition),) = registry.METRIC_REGISTRY.items()
    assert (name, definition.name, definition.title) == ("hits", "hits", "TP")
    assert definition.formula is count_true_positives
