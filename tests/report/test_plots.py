import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.metrics.registry import METRIC_REGISTRY
from gpumetrics.report.page import describe_metric
from tests.samples import softmax

matplotlib = pytest.importorskip("matplotlib")
Figure = pytest.importorskip("matplotlib.figure").Figure
pytest.importorskip("jinja2")

rng = np.random.default_rng(0)
Y_TRUE = rng.random(3000) < 0.3
SCORES = 1 / (1 + np.exp(rng.normal(1 - Y_TRUE[:, None] * np.linspace(2, 0, 300))))
PLOTS = ["plot_roc", "plot_precision_recall", "plot_calibration", "plot_confusion_matrix"]
PLOTS += ["plot_gains", "plot_net_benefit"]


def draw_plot(result, method_name, **options):
    ax = Figure().add_subplot()
    assert getattr(result, method_name)(ax, **options) is ax
    ax.figure.draw_without_rendering()
    return ax


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_areas_under_plotted_curves_match_metrics(backend):
    result = gm.evaluate(Y_TRUE, SCORES[:, 0])
    for plot, metric in zip(PLOTS, ["roc_auc", "average_precision"], strict=False):
        x, y = draw_plot(result, plot).lines[0].get_data()
        assert np.trapezoid(y, x) == pytest.approx(result[metric], abs=2e-3)


def test_calibration_and_confusion_plots_match_data(backend):
    result = gm.compare([0, 1, 1, 1], {"a": [0.1, 0.15, 0.7, 0.9], "b": [0.9, 0.1, 0.1, 0.1]})
    points = draw_plot(result, "plot_calibration").lines[0].get_xydata()
    np.testing.assert_allclose(points, [[0.125, 0.5], [0.7, 1], [0.9, 1]])
    for model, counts in [(None, "1012"), ("b", "0130")]:
        ax = draw_plot(result, "plot_confusion_matrix", model=model)
        assert [text.get_text() for text in ax.texts] == list(counts)


def test_legend_is_truncated_for_many_models():
    result = gm.compare(Y_TRUE, SCORES[:, ::6])
    assert get_legend_labels(draw_plot(result, "plot_roc")) == [
        *list(result.sketches)[:7],
        "43 more",
    ]


def test_plots_of_many_classes_show_worst_class():
    y_true = np.arange(5000) % 1000
    separation = np.where(np.arange(1000) == 123, -9, 9)
    result = gm.evaluate(y_true, softmax(rng.normal(np.eye(1000)[y_true] * separation)))
    assert get_legend_labels(draw_plot(result, "plot_roc"))[::7] == ["123", "993 more"]
    tick_labels = [
        text.get_text() for text in draw_plot(result, "plot_confusion_matrix").get_yticklabels()
    ]
    assert len(tick_labels) == 25
    assert "123" in tick_labels


@pytest.mark.parametrize("digits", [1, 9])
def test_net_benefit_and_gains_plots_match_metrics(digits):
    scores = SCORES[:, 0].round(digits)
    result = gm.evaluate(Y_TRUE, scores)
    for risk, benefit in draw_plot(result, "plot_net_benefit").lines[0].get_xydata()[3:150:21]:
        (expected,) = gm.evaluate(Y_TRUE, scores, f"net_benefit@threshold={risk}").values()
        assert benefit == pytest.approx(expected, abs=1e-12 if digits == 1 else 3e-3)
    recall = np.interp(0.2, *draw_plot(result, "plot_gains").lines[0].get_data())
    assert recall == pytest.approx(
        gm.evaluate(Y_TRUE, scores, "recall@20%")["recall@20%"], abs=3e-3
    )


def test_log_scale_shows_lowest_false_positive_rates():
    ax = draw_plot(gm.evaluate(Y_TRUE, SCORES[:, 0]), "plot_roc", log_fpr=True)
    assert ax.get_xscale() == "log"
    assert ax.get_xlim()[0] < 0.001
    (expected,) = gm.evaluate(Y_TRUE, SCORES[:, 0], "recall@fpr=0.01").values()
    assert np.interp(0.01, *ax.lines[0].get_data()) == pytest.approx(expected, abs=0.01)


def test_difference_plot_includes_worse_group():
    shop = np.where(np.arange(3000) < 600, 77, np.arange(3000) % 60)
    models = {"old": SCORES[:, 0], "$new$": np.where(shop == 77, SCORES[:, -1], SCORES[:, 1])}
    result = gm.compare(Y_TRUE, models, "roc_auc", by={"shop": shop}, baseline="old")
    ax = draw_plot(result, "plot_differences")
    labels = [text.get_text() for text in ax.get_yticklabels()]
    assert (labels[0], labels[-1], len(labels)) == ("ROC AUC", "shop 77", 25)
    assert get_legend_labels(ax) == ["$new$", "worse"]
    assert ax.lines[0].get_xdata()[[0, -1]].tolist() == [
        result.tests["difference"][0],
        result.group_tests["difference"][-1],
    ]


def test_report_describes_input_and_defines_each_metric(tmp_path):
    row_options = {"sample_weight": np.arange(3000) % 3, "clusters": np.arange(3000) // 5}
    result = gm.compare(
        np.where(np.arange(3000) < 10, -1, Y_TRUE), SCORES[:, :2], ignore_index=-1, **row_options
    )
    result.save_report(tmp_path / "r.html", "<March>")
    page = (tmp_path / "r.html").read_text("utf-8")
    for phrase in "<h1>&lt;March&gt;", "% of the weight", "598, whose", "10 rows with the ignored":
        assert phrase in page
    for name in [*METRIC_REGISTRY, "top_3_accuracy", "F0.5_macro", "AUC@fpr=0.1"]:
        assert "author" not in describe_metric(name)


@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.parametrize("multilabel", [False, True])
def test_names_are_not_mathtext(plot, multilabel):
    names, class_indices = ["$\\bad{$", "_hidden", "$$"], np.arange(60) % 3
    scores = softmax(rng.normal(size=(60, 3))) * (0.9 if multilabel else 1)
    y_true = np.eye(3)[class_indices] if multilabel else np.array(names)[class_indices]
    evaluation_ax = draw_plot(gm.evaluate(y_true, scores, labels=names), plot)
    comparison_ax = draw_plot(gm.compare(y_true, dict.fromkeys(names, scores), labels=names), plot)
    if plot in PLOTS[:2]:
        assert get_legend_labels(evaluation_ax) == get_legend_labels(comparison_ax) == names


@pytest.mark.parametrize("plot", PLOTS)
def test_plot_without_data_raises_with_reason(plot):
    with pytest.raises(ValueError, match="curves=True"):
        getattr(gm.compare(Y_TRUE, SCORES[:, :2], curves=False), plot)()


@pytest.mark.slow
def test_report_of_many_models_is_small_and_self_contained(tmp_path):
    models = {f"{index:03}" + "long name " * 50: scores for index, scores in enumerate(SCORES.T)}
    metrics = list(gm.evaluate(Y_TRUE, SCORES[:, 0]))
    gm.compare(Y_TRUE, models, metrics, by=np.arange(3000) % 500).save_report(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert len(page.encode()) < 2_000_000
    assert re.findall("<h2>(.*?)<", page) == [
        *("What was evaluated", "Leaderboard", "Differences", "Other metrics", "Plots"),
        *("Paired tests", "Groups", "Notes", "Terms"),
    ]
    assert set(re.findall(r'(?:src|href)="(.....)', page)) == {"data:"}


def test_evaluation_report_escapes_class_names(tmp_path):
    gm.evaluate(["<猫>", "b", "c"], np.eye(3) * 0.7 + 0.1).save_report(tmp_path / "r.html")
    assert "<td>&lt;猫&gt;</td>" in (tmp_path / "r.html").read_text("utf-8")


def test_failed_write_keeps_existing_report(tmp_path, monkeypatch):
    def raise_disk_full(path, text, encoding):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    (path := tmp_path / "r.html").write_text("old")
    monkeypatch.setattr(Path, "write_text", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*r\.html"):
        gm.evaluate([0, 1], [0, 1], "f1").save_report(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_save_report_from_several_threads_leaves_global_state(tmp_path):
    result = gm.evaluate([0, 1, 0, 1], [0, 1, 1, 1], "accuracy")
    with matplotlib.rc_context({"font.size": 23}):
        expected = dict(matplotlib.rcParams.copy()), list(warnings.filters)
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(result.save_report, [tmp_path / f"{i}.html" for i in range(8)]))
        assert (dict(matplotlib.rcParams.copy()), warnings.filters) == expected
