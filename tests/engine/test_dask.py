import contextlib
import ctypes
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import gpumetrics as gm
from benchmarks.coverage import TO_DECIDE_WITH
from tests.api.batches import assert_same_result, every_stream, every_weighting
from tests.backends.shrunk import count_any_keys
from tests.inference.test_subsets import create_problem

dask = pytest.importorskip("dask")
import dask.array as da  # noqa: E402

from gpumetrics.engine.dask import executor, influence_tasks, range_partitioning  # noqa: E402

rng = np.random.default_rng(0)
Y_TRUE = rng.random(4000) < 0.3
MODELS = {
    name: np.where(rng.random(4000) < 0.5, 0.5, rng.random(4000) * 0.8 + Y_TRUE * skill)
    for name, skill in [("a", 0.1), ("b", 0.2)]
}


@pytest.fixture(autouse=True)
def use_small_score_ranges(monkeypatch):
    monkeypatch.setattr(executor, "ELEMENTS_PER_TASK", 40)
    monkeypatch.setattr(executor, "MAX_MERGE_TASKS", 8)
    with dask.config.set(scheduler="synchronous"):
        yield


@every_stream
@every_weighting
@pytest.mark.slow
def test_unequal_chunks_match_in_memory_result(backend, stream, weights):
    y_true, y_score, options = stream
    truth = da.from_array(y_true, {0: (1, 0, 60, 58, 1)})
    scores = da.from_array(y_score, ((30, 90), 4)[: y_score.ndim])
    result = gm.evaluate(truth, scores, sample_weight=weights, **options)
    expected = gm.evaluate(y_true, y_score, sample_weight=weights, **options)
    assert_same_result(result, expected, exactly=weights is None)


def assert_same_comparison(result, expected):
    for table in ("metrics", "tests", "group_tests"):
        for name, column in getattr(expected, table).items():
            if column.dtype.kind == "f":
                np.testing.assert_allclose(
                    getattr(result, table)[name], column, rtol=1e-4, atol=1e-7
                )
            else:
                np.testing.assert_array_equal(getattr(result, table)[name], column)
    assert result.notes == expected.notes


@pytest.mark.parametrize(
    "options",
    [
        lambda frame: {},
        lambda frame: {"sample_weight": frame["w"], "clusters": frame["user"], "by": frame["site"]},
        lambda frame: {
            "by": {"site": frame["site"], "both": frame[["site", "fold"]]},
            "baseline": "a",
        },
        lambda frame: {"by": frame["user"], "metrics": ["group_roc_auc", "ap"]},
        lambda frame: {"folds": frame["fold"], "by": frame["site"]},
        lambda frame: {"metrics": ["ks", "break_even", "ece", "mcc"], "by": frame["site"]},
        lambda frame: {
            "metrics": TO_DECIDE_WITH,
            "weight_type": "sampling",
            "by": frame["site"],
            "sample_weight": frame["w"],
        },
    ],
    ids=["default", "clusters", "multi-column", "many groups", "folds", "thresholds", "decisions"],
)
def test_compare_matches_in_memory_result(pd, options, monkeypatch):
    monkeypatch.setattr(executor, "MAX_MERGE_TASKS", 4)
    dd = pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame({"y": np.where(Y_TRUE, "yes", "no"), "w": rng.random(4000), **MODELS})
    frame["user"] = [f"u{index}" for index in rng.integers(0, 300, 4000)]
    frame["site"], frame["fold"] = np.sort(rng.choice(["a", "b"], 4000)), np.arange(4000) % 3
    frame["keep"] = np.arange(4000) > 1100
    result, expected = (
        gm.compare(table["y"], table[["a", "b"]], **options(table))
        for table in (
            unfiltered[unfiltered["keep"]] for unfiltered in (dd.from_pandas(frame, 4), frame)
        )
    )
    assert_same_comparison(result, expected)
    assert not np.isnan(result.tests["p_value"]).all()


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_runs_with_several_classes_match_in_memory_result(backend, task):
    y_true, models, _ = create_problem(task)
    metrics, groups = ["ap", "roc_auc_micro", "f1", "accuracy", "log_loss"], np.arange(300) % 2

    def compare_runs(convert):
        a, b = map(convert, models.values())
        return gm.compare(
            y_true, {"a": a, "both": gm.Runs([a, b])}, metrics, by=groups, baseline="a"
        )

    assert_same_comparison(
        compare_runs(lambda m: da.from_array(m, {0: 170})), compare_runs(np.asarray)
    )


@pytest.mark.parametrize("clusters", [None, np.arange(4000) // 2])
def test_bucketed_standard_errors_do_not_depend_on_partitioning(monkeypatch, clusters):
    monkeypatch.setattr(influence_tasks, "MAX_BUCKET_ENTRIES", 1500)
    order = np.lexsort([MODELS["a"], Y_TRUE])
    y_true, matrix = Y_TRUE[order], np.transpose(list(MODELS.values()))[order]
    exact, large_chunks, small_chunks = (
        gm.compare(y_true, scores, clusters=clusters).tests["standard_error"]
        for scores in (matrix, da.from_array(matrix, 2100), da.from_array(matrix, 400))
    )
    np.testing.assert_allclose(large_chunks, small_chunks, rtol=1e-5)
    assert 1e-3 < abs(large_chunks / exact - 1).max() < 0.08


def test_bootstrap_falls_back_to_influence_method():
    result = gm.compare(
        Y_TRUE, da.from_array(np.c_[MODELS["a"], MODELS["b"]], 2000), "f1", n_resamples=9
    )
    assert result.tests["method"].tolist() == ["influence"]
    assert "not resampled" in result.notes[-1]


def test_model_matrix_with_unknown_chunk_sizes_is_compared():
    matrix = da.from_array(np.transpose(list(MODELS.values())), 700)
    lazy_mask = matrix[:, 0] != 0.5
    result = gm.compare(da.from_array(Y_TRUE, 700)[lazy_mask], matrix[lazy_mask], "roc_auc")
    mask = MODELS["a"] != 0.5
    expected = sorted(gm.roc_auc_score(Y_TRUE[mask], s[mask]) for s in MODELS.values())[::-1]
    assert result.metrics["value"].tolist() == expected


def test_merge_tasks_each_hold_fraction_of_scores(monkeypatch):
    sizes, merge = [], range_partitioning.merge_runs
    monkeypatch.setattr(
        range_partitioning,
        "merge_runs",
        lambda runs: sizes.append(sum(len(r.scores) for r in runs)) or merge(runs),
    )
    gm.evaluate(Y_TRUE, da.from_array(MODELS["a"], 500))
    assert len(sizes) == 8
    assert max(sizes) < sum(sizes) / 6


def test_invalid_dask_input_raises():
    scores = da.from_array(np.where(np.arange(4000) == 1203, np.nan, 0.5), 1000)
    for call, message in [
        (lambda: gm.evaluate(Y_TRUE, scores), "starts at row 1,000: y_score has a miss.* row 203"),
        (lambda: gm.evaluate(Y_TRUE[1:], scores), "3,999 rows, but y_score has 4,000"),
        (lambda: gm.roc_auc_score(Y_TRUE, scores), "only evaluate and compare"),
        (lambda: gm.compare(Y_TRUE, da.full((4000, 2), 0.5)), "one model's probabilities"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_evaluation_survives_worker_failure(tmp_path):
    pytest.importorskip("distributed")
    np.save(tmp_path / "input.npy", [Y_TRUE, MODELS["b"]])
    command = [sys.executable, "-m", "tests.engine.worker_failure_script", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], start_new_session=True, timeout=200)
    assert len(list(tmp_path.glob("load *"))) > 2
    result = pickle.loads((tmp_path / "result").read_bytes())
    assert_same_result(result, gm.evaluate(Y_TRUE * 1.0, MODELS["b"]), exactly=True)


def test_columns_of_one_frame_stay_paired_in_any_row_order(pd):
    dd = pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame({"id": range(4000), "y": Y_TRUE, "s": MODELS["b"]})
    left, right = (
        dd.from_pandas(frame[["id", c]].sample(frac=1, random_state=1), 6, sort=False) for c in "ys"
    )
    shuffled = dd.from_pandas(frame, 4).map_partitions(
        lambda partition: partition.sample(frac=1, ignore_index=True)
    )
    for lazy in (left.merge(right, on="id"), shuffled):
        with dask.config.set(scheduler="threads"):
            assert gm.evaluate(lazy["y"], lazy["s"])["roc_auc"] == gm.roc_auc_score(
                Y_TRUE, MODELS["b"]
            )

    lazy = dd.from_pandas(frame, 4)
    with pytest.raises(ValueError, match="different orders"):
        gm.evaluate(lazy["y"], lazy.sort_values("s").persist()["s"])
    with pytest.raises(ValueError, match="only evaluate and compare"):
        gm.Evaluator().update(lazy["y"], lazy["s"])


def test_groups_missing_from_some_partitions_match_in_memory_result(pd):
    dd = pytest.importorskip("dask.dataframe")
    days = pd.date_range("2024-03-01", periods=4000, freq="5min", tz="Asia/Tokyo").floor("D")
    sites = np.where(np.arange(4000) < 3900, "large", rng.choice(["b", "a"], 4000))
    frame = pd.DataFrame({"y": Y_TRUE, "day": days, "site": sites, **MODELS})
    for by in ("day", "site"):
        result, expected = (
            gm.compare(f["y"], f[["a", "b"]], by=f[by]) for f in (dd.from_pandas(frame, 5), frame)
        )
        assert_same_comparison(result, expected)


def assert_same_errors(y_true, models, metric, chunks, rel=1e-5, **options):
    chunked = {name: da.from_array(scores, chunks) for name, scores in models.items()}
    actual, expected = (
        gm.compare(y_true, inputs, metric, **options) for inputs in (chunked, models)
    )
    for table in ("metrics", "tests"):
        errors = [getattr(comparison, table)["standard_error"] for comparison in (actual, expected)]
        assert errors[0] == pytest.approx(errors[1], rel=rel)


def test_counted_score_with_zero_weight_keeps_standard_errors(backend, monkeypatch):
    count_any_keys(monkeypatch)
    models = {name: (10 * scores).astype(np.uint8) for name, scores in MODELS.items()}
    assert_same_errors(Y_TRUE, models, "roc_auc", 4000, sample_weight=models["a"] != 3)


@pytest.mark.parametrize("options", [{}, {"by": np.arange(4000) % 2}], ids=["overall", "by"])
def test_ignored_label_with_unequal_chunks_matches_memory(options):
    y_true = np.where(np.arange(4000) % 7 == 0, -100, Y_TRUE)
    y_true[1500:3000] = -100
    chunked = {"a": da.from_array(MODELS["a"], 1500), "b": da.from_array(MODELS["b"], 900)}
    result, expected = (
        gm.compare(y_true, models, "roc_auc", ignore_index=-100, **options)
        for models in (chunked, MODELS)
    )
    assert_same_comparison(result, expected)


@pytest.mark.parametrize("scale", [1e42, 1e-42, 1e200])
def test_weight_scale_does_not_change_comparison(scale):
    # The partitions' largest weights differ, and the last partition has no weight.
    weights = rng.random(4000) * np.repeat([1, 16, 0], [1500, 1500, 1000])
    chunked = {name: da.from_array(scores, 1500) for name, scores in MODELS.items()}
    metrics = ["roc_auc", "ap", "log_loss", "f1"]
    result = gm.compare(Y_TRUE, chunked, metrics, sample_weight=weights * scale)
    assert_same_comparison(result, gm.compare(Y_TRUE, MODELS, metrics, sample_weight=weights))
    matrices = [
        gm.evaluate(Y_TRUE, models["a"], "f1", sample_weight=weights * scale).confusion_matrix
        for models in (chunked, MODELS)
    ]
    np.testing.assert_allclose(*matrices)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": np.zeros(4000)}, "sample_weight is zero"),
        ({"sample_weight": np.full(4000, 1e305)}, r"sample_weight reaches 1e\+305"),
        ({"ignore_index": 1}, "ignore_index=1"),
    ],
)
def test_unusable_weights_and_labels_raise(options, message):
    with pytest.raises(ValueError, match=message):
        gm.evaluate(np.ones(4000, int), da.from_array(MODELS["a"], 1000), **options)


@pytest.mark.parametrize("scheduler", ["threads", "in-process workers"])
def test_allocator_of_calling_process_is_not_configured(monkeypatch, scheduler):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")  # A LocalCluster leaves this behind.
    with contextlib.ExitStack() as stack:
        if scheduler == "in-process workers":
            client = distributed.Client(
                processes=False,
                n_workers=1,
                protocol="tcp",
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
            )
            scheduler = stack.enter_context(client)
        stack.enter_context(dask.config.set(scheduler=scheduler))
        load_library = stack.enter_context(mock.patch.object(ctypes, "CDLL"))
        result = gm.evaluate(Y_TRUE, da.from_array(MODELS["a"], 2000), "roc_auc")
    assert result["roc_auc"] == gm.roc_auc_score(Y_TRUE, MODELS["a"])
    load_library.return_value.mallopt.assert_not_called()


def test_fractional_cluster_ids_match_in_memory_result():
    assert_same_errors(Y_TRUE, MODELS, "roc_auc", 1500, clusters=np.arange(4000) % 50 / 8)


def test_class_predicted_by_one_model_does_not_change_buckets(monkeypatch):
    monkeypatch.setattr(influence_tasks, "ENTRIES_PER_STRATUM", 128)
    y_true = np.arange(450) % 3
    a = np.where(np.arange(450) % 5 < 4, y_true, 0)
    models = {"a": a, "b": np.append(3, a[1:])}
    assert_same_errors(y_true, models, "accuracy", 150, 0.2, sample_weight=np.ones(450))


@pytest.mark.parametrize("ratio", [1e30, 1e50])
@pytest.mark.parametrize("chunk_size", [None, 1500], ids=["memory", "dask"])
def test_group_weight_scale_does_not_change_group_values(monkeypatch, chunk_size, ratio):
    monkeypatch.setattr(executor, "ELEMENTS_PER_TASK", 10_000)  # The groups share one task.
    groups, weights = np.arange(4000) % 3, rng.random(4000)
    models = {n: da.from_array(s, chunk_size) for n, s in MODELS.items()} if chunk_size else MODELS
    scaled_weights = weights * np.array([ratio**0.5, ratio**-0.5, 1])[groups]
    result = gm.compare(Y_TRUE, models, ["ap", "roc_auc"], sample_weight=scaled_weights, by=groups)
    expected = gm.compare(Y_TRUE, MODELS, ["ap", "roc_auc"], sample_weight=weights, by=groups)
    for column in ("difference", "standard_error"):
        np.testing.assert_allclose(result.group_tests[column], expected.group_tests[column], 1e-4)
