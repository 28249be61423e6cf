from unittest import mock

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.api import comparison
from gpumetrics.report import page, text_tables
from gpumetrics.utils.tables import select_rows

Y_TRUE = np.arange(200) % 2
SCORES = np.random.default_rng(0).normal(Y_TRUE[:, None], size=(200, 250))


@pytest.mark.parametrize("render", [repr, gm.Comparison.to_markdown, gm.Comparison._repr_html_])
def test_rendering_builds_leaderboard_once(render):
    result = gm.compare(Y_TRUE, SCORES[:, :3])
    with mock.patch.object(comparison, "Leaderboard", wraps=comparison.Leaderboard) as constructor:
        render(result)
    assert constructor.call_count == 1


def test_rendering_reflects_modified_attributes():
    result = gm.compare(Y_TRUE, SCORES[:, :3], "auroc", by=np.arange(200) // 5)
    assert "(10 more)" in repr(result)
    assert "more)" not in result.to_text()
    result.metrics = select_rows(result.metrics, slice(3))
    result.notes.append("A late note.")
    assert "by group" not in repr(result)
    assert "A late note." in repr(result)


def test_report_formats_only_displayed_tests():
    result = gm.compare(Y_TRUE, SCORES, "roc_auc", baseline=0, curves=False)
    with mock.patch.object(
        text_tables, text_tables.format_p_value.__name__, wraps=text_tables.format_p_value
    ) as p_value:
        (tests,) = result._build_page().after_plots
    assert p_value.call_count == 2 * page.MAX_REPORT_ROWS
    assert (len(tests.table), tests.table[-1][0]) == (page.MAX_REPORT_ROWS + 2, "(49 more)")


def test_summary_calls_macro_average_the_default():
    result = gm.evaluate([0, 1, 2], [0, 1, 1], ["f1", "f1_micro", "f1_weighted"])
    assert repr(result).startswith("Multiclass, 3 rows, 3 classes, macro averages by default\n")
