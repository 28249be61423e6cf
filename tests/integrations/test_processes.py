"""Lightning and Accelerate on two processes. All tests share one run of two_processes.py."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import gpumetrics as gm

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "lightning_validation.py"
pytestmark = pytest.mark.filterwarnings("default", "error:::gpumetrics")


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("processes")
    command = [sys.executable, Path(__file__).with_name("two_processes.py"), EXAMPLE_PATH]
    loopback = {"MASTER_ADDR": "127.0.0.1"}
    if sys.platform == "linux":
        loopback["GLOO_SOCKET_IFNAME"] = "lo"
    environment = os.environ | loopback
    subprocess.run(command, cwd=output_directory, env=environment, check=True, timeout=300)
    return [json.loads((output_directory / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(params=[0, 1], ids=["rank 0", "rank 1"])
def results(request, results_by_rank):
    return results_by_rank[request.param]


def evaluate_example(metrics):
    example = runpy.run_path(str(EXAMPLE_PATH))
    features, labels = example["rows"].tensors
    return gm.evaluate(labels, example["model"].network(features), metrics, from_logits=True)


def test_lightning_counts_each_row_once(results):
    expected = evaluate_example(["accuracy", "f1", "roc_auc", "log_loss"])
    assert results["lightning"] == pytest.approx(dict(expected), abs=1e-6)


def test_process_without_rows_gets_merged_result(results):
    assert results["empty process"] == {"hits": 2}


def test_error_in_one_process_raises_in_all(results):
    assert results["invalid batch"].startswith("In process 1: In batch 0")
    assert "ignore_index=-100" in results["ignored labels"]


def test_evaluation_merges_all_processes(results):
    expected = pytest.approx(evaluate_example("iou").per_class["iou"].tolist())
    assert results["per-class iou"] in ([expected] * 2, [expected] * 3)


def test_copy_of_evaluator_has_only_local_rows(results_by_rank):
    assert [results["copy"] for results in results_by_rank] == [51, 50]


def test_exact_sampler_in_prepared_loader_raises(results):
    assert "accelerator.prepare" in results["prepared loader"]
    assert results["unprepared loader"] == {"precision@10": pytest.approx(0.3), "rows": 101}


def test_exact_sampler_in_dispatched_loader_raises(results_by_rank):
    assert "accelerator.prepare" in results_by_rank[0]["dispatched loader"]


@pytest.mark.parametrize("case", ["gathered", "gathered evaluation", "no sampler"])
def test_replicated_rows_ask_for_sync_on_compute(results, case):
    assert "sync_on_compute=False" in results[case]
    assert "202 rows for 101" in results[case]


def test_sync_on_compute_selects_reading_of_replicated_rows(results):
    assert results["gathered without sync"] == {"precision@10": pytest.approx(0.3)}
    assert results["gathered with sync"] == {"precision@10": pytest.approx(0.6)}


def test_replicated_rows_are_accepted_if_value_is_unaffected(results):
    expected = gm.roc_auc_score([index % 50 < 3 for index in range(101)], range(101, 0, -1))
    assert results["gathered ratio"] == {"roc_auc": pytest.approx(expected)}
