"""Every file format gives the same results as its arrays give in the Python API."""

import gzip
import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import gpumetrics as gm
from gpumetrics.io import session
from tests.cli.predictions import AREAS, IDS, ROWS, A, B, Y, save_table
from tests.samples import softmax

rng = np.random.default_rng(3)
COLUMNS = {"y": Y, "a": A[:, 1].copy(), "b": B[:, 1].copy()}
EXPECTED_AUCS = dict(zip("ab", AREAS, strict=True))
CLASSES = np.arange(ROWS) % 4
LOGITS = rng.normal(np.eye(4)[CLASSES]).astype(np.float32)


@pytest.fixture(autouse=True, params=["in memory", "read again"])
def _memory_limit(request, monkeypatch):
    if request.param == "read again":
        monkeypatch.setattr(session, "BYTES_IN_MEMORY", 0)


def save_pt(name, columns):
    torch = pytest.importorskip("torch")
    torch.save({key: torch.from_numpy(column) for key, column in columns.items()}, name)


def to_arrow_table(columns):
    return pa.table(
        {name: list(column) if column.ndim > 1 else column for name, column in columns.items()}
    )


def save_arrow_stream(name, columns):
    with pa.ipc.new_stream(name, (table := to_arrow_table(columns)).schema) as writer:
        writer.write_table(table)


def save_json(name, columns):
    Path(name).write_text("\n".join(map(json.dumps, to_arrow_table(columns).to_pylist())))


WRITERS = {
    "m.npz": lambda name, columns: np.savez_compressed(name, **columns, names=["x"], epoch=3),
    "m.safetensors": lambda name, columns: safetensors.numpy.save_file(columns, name),
    "m.pt": save_pt,
    "m.feather": lambda name, columns: pa.feather.write_feather(to_arrow_table(columns), name),
    "m.arrow": save_arrow_stream,
    "m.parquet.gzip": lambda name, data: pq.write_table(
        to_arrow_table(data), name, compression="gzip"
    ),
    "m.jsonl": save_json,
}


@pytest.mark.parametrize("name", WRITERS)
def test_format_reads_score_columns_and_matrices(shell, name):
    WRITERS[name](name, COLUMNS)
    assert shell.values(name) == EXPECTED_AUCS
    WRITERS[name](name, {"y": CLASSES, "net": LOGITS, "guess": LOGITS.argmax(axis=1)})
    expected = gm.evaluate(CLASSES, LOGITS, from_logits=True)["log_loss"]
    assert shell.values(name, "--logits", metric="log_loss") == {"net": pytest.approx(expected)}


@pytest.mark.parametrize("name", ["m.npz", "m.feather", "m.arrow", "m.safetensors"])
def test_float16_score_at_threshold_is_positive(shell, name):
    WRITERS[name](name, {"y": np.array([0, 1]), "a": np.array([0.05, 0.1], np.float16)})
    assert shell.values(name, "--threshold", 0.1, metric="accuracy") == {"a": 1}


def test_bfloat16_safetensors_match_library(shell):
    columns = {"a": A[:, 1].astype(ml_dtypes.bfloat16), "b": B.astype(ml_dtypes.bfloat16)}
    safetensors.numpy.save_file({"y": Y, **columns}, "m.safetensors")
    expected = {name: gm.evaluate(Y, scores)["roc_auc"] for name, scores in columns.items()}
    assert shell.values("m.safetensors") == expected


@pytest.mark.parametrize("paths", [["runs/*.npy"], ["runs"], None])
def test_array_files_are_grouped_into_runs(shell, paths):
    Path("runs").mkdir()
    np.save("labels.npy", CLASSES)
    sweep = {
        config: [rng.normal(separation * np.eye(4)[CLASSES]) for _ in range(3)]
        for config, separation in [("lr0.1", 2), ("lr0.01", 1)]
    }
    for config, runs in sweep.items():
        for seed, logits in enumerate(runs):
            np.save(f"runs/{config}_seed{seed}.npy", logits)
    files = paths or sorted(map(str, Path("runs").iterdir()))
    result = shell.json(*files, "--truth", "labels.npy", "--logits", "--runs", r"seed\d+")
    expected = gm.compare(CLASSES, {c: gm.Runs(r) for c, r in sweep.items()}, from_logits=True)
    assert result["tests"] == [pytest.approx(record) for record in expected.to_dict()["tests"]]
    assert "matches no model" in shell.error(*files, "--truth", "labels.npy", "--runs", "fold")


def test_run_pattern_matches_directory_names(shell):
    for directory, model in [("a/seed1", A), ("a/seed2", A), ("b/seed1", B)]:
        Path(f"out/{directory}").mkdir(parents=True)
        np.save(f"out/{directory}/p.npy", model)
    np.save("labels.npy", Y)
    assert shell.values("out", "--truth", "labels.npy", "--runs", r"seed\d") == EXPECTED_AUCS


def test_array_pairs_with_table_of_text_labels(shell):
    save_table("truth.csv", {"id": IDS, "y": np.array(list("abcd"))[CLASSES], "site": Y})
    np.save("net.npy", softmax(LOGITS))
    expected = gm.evaluate(CLASSES, softmax(LOGITS))["roc_auc"]
    assert shell.values("net.npy", "--truth", "truth.csv", "--by", "site") == {"net": expected}
    np.save("net.npy", LOGITS[1:])
    assert "59 rows and truth.csv has 60" in shell.error("net.npy", "--truth", "truth.csv")


def test_multidimensional_labels_match_flattened_labels(shell):
    labels = np.where(np.arange(ROWS) % 7, CLASSES, -100).reshape(10, 6)
    np.save("labels.npy", labels)
    np.save("net.npy", LOGITS.reshape(10, 6, 4))
    expected = gm.evaluate(labels.ravel(), LOGITS, from_logits=True, ignore_index=-100)["f1"]
    arguments = ["net.npy", "--truth", "labels.npy", "--logits", "--ignore-label", "-100"]
    assert shell.values(*arguments, metric="f1") == {"net": expected}


def test_list_columns_skip_non_models_and_report_nulls(shell):
    tokens, embedding = [[1] * (n % 3 + 1) for n in range(ROWS)], list(LOGITS)
    scores = [None, [0.5, None], *A[2:].tolist()]
    pq.write_table(pa.table({"y": Y, "t": tokens, "e": embedding, "a": scores}), "m.parquet")
    assert "column 'a': the cell in data row 1 is missing" in shell.error("m.parquet")
    assert shell.values("m.parquet", "--drop-missing") == {"a": gm.roc_auc_score(Y[2:], A[2:, 1])}


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("name", ["m.npy", "m.npz", "m.pt", "raw.npy", "raw.pt"])
def test_pickled_code_is_never_executed(shell, name):
    np.save("labels.npy", Y)
    np.save("m.npy", objects := np.array([Payload()] * ROWS))
    np.savez("m.npz", a=objects)
    if name.endswith(".pt"):
        pytest.importorskip("torch").save({"a": Payload()}, "m.pt")
    if name.startswith("raw"):
        shell.write(name, pickle.dumps(Payload(), protocol=2))
    error = shell.error(name, "--truth", "labels.npy")
    assert f"{name} cannot be read" in error
    assert "pickled" in error or name == "raw.npy"
    assert not Path("ran").exists()


def test_workbook_must_have_one_data_sheet(shell):
    frame = pd.DataFrame(COLUMNS)
    with pd.ExcelWriter("m.xlsx") as workbook:
        pd.DataFrame({"About": ["Two models"]}).to_excel(workbook, sheet_name="About")
        frame.to_excel(workbook, sheet_name="Data", startrow=3, startcol=1)
        workbook.sheets["Data"]["A1"] = "Validation, 2026"
    assert shell.values("m.xlsx") == EXPECTED_AUCS
    with pd.ExcelWriter("m.xlsx", mode="a") as workbook:
        frame.to_excel(workbook, sheet_name="Old")
    assert "'Data', 'Old'" in shell.error("m.xlsx")


def test_short_sheet_is_skipped_only_if_its_columns_differ(shell):
    frame = pd.DataFrame(COLUMNS)
    with pd.ExcelWriter("m.xlsx") as workbook:
        frame.to_excel(workbook, sheet_name="Train", index=False)
        legend = pd.DataFrame({"column": list(COLUMNS), "meaning": ["label", "old", "new"]})
        legend.to_excel(workbook, sheet_name="Legend", index=False)
    assert shell.values("m.xlsx") == EXPECTED_AUCS
    with pd.ExcelWriter("m.xlsx", mode="a") as workbook:
        frame[["a", "y"]][:12].to_excel(workbook, sheet_name="Test", startrow=2)
    assert "sheets 'Train', 'Test' in" in shell.error("m.xlsx")


def test_standard_input_matches_file(shell):
    text = pd.DataFrame(COLUMNS).to_csv(index=False)
    assert shell.run("-", input=text).stdout == shell.run(shell.write("a.csv", text)).stdout != ""
    assert "is empty" in shell.run("-", input="").stderr


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_encoding_option_decodes_file(shell, encoding, compress):
    name = "a.csv" + ".gz" * (compress is not bytes)
    shell.write(name, compress("y;café €\r\n0;0,2\r\n1;0,7\r\n".encode(encoding)))
    assert shell.values(name, "--encoding", encoding) == {"café €": 1}
    assert "not in the encoding ascii" in shell.error(name, "--encoding", "ascii")
    assert "unknown" in shell.error(name, "--encoding", "klingon")


def test_partition_keys_become_columns(shell):
    frame = pd.DataFrame(COLUMNS).assign(site=np.array(["a/b", "JP"])[CLASSES % 2], day=CLASSES * 4)
    frame.to_parquet("t", partition_cols=["site", "day"])
    records = shell.json("t", "--by", "day", "--by", "site,day", "--metric", "f1")["metrics"]
    assert list(dict.fromkeys((r["by"], r["group"]) for r in records))[1:] == [
        *(("day", day) for day in ("0", "4", "8", "12")),
        *(("site,day", group) for group in ("JP / 4", "JP / 12", "a/b / 0", "a/b / 8")),
    ]
    assert shell.values("t") == EXPECTED_AUCS


def test_same_order_option_pairs_rows_by_position(shell):
    files = [save_table(f"{name}.csv", {"id": IDS, "p": COLUMNS[name]}) for name in "ab"]
    arguments = [*files, "--truth", save_table("truth.csv", {"y": Y})]
    assert "--same-order" in shell.error(*arguments)
    assert shell.values(*arguments, "--same-order") == EXPECTED_AUCS
    save_table("b.csv", {"id": IDS[::-1], "p": B[::-1, 1]})
    assert "different orders" in shell.error(*arguments, "--same-order")


LONG_TABLE = pd.concat(
    pd.DataFrame(
        {"row": IDS, "y": Y, "config": name, "seed": seed, "lr": lr, "p": scores[:, 1] ** seed}
    )
    for name, scores, lr in [("a", A, 0.1), ("b", B, 0.01)]
    for seed in (1, 2)
).sample(frac=1, random_state=0)
LONG_TABLE_OPTIONS = ["--id", "row", "--model-column", "config", "--run-column", "seed"]


@pytest.mark.parametrize("layout", ["one file", "partitioned", "separate labels"])
def test_long_table_matches_library_runs(shell, layout):
    arguments = [save_table("t/sweep.parquet", LONG_TABLE)]
    if layout == "partitioned":
        LONG_TABLE.to_parquet("parts", partition_cols=["config", "seed"])
        arguments = ["parts"]
    if layout == "separate labels":
        save_table("t/sweep.parquet", LONG_TABLE.drop(columns="y"))
        arguments += ["--truth", save_table("truth.csv", {"row": IDS, "y": Y})]
    runs = {name: gm.Runs([COLUMNS[name], COLUMNS[name] ** 2]) for name in "ab"}
    expected = gm.compare(Y, runs).to_dict()["tests"]
    assert shell.json(*arguments, *LONG_TABLE_OPTIONS)["tests"] == [
        pytest.approx(record) for record in expected
    ]


def test_long_table_drops_missing_predicted_label(shell):
    class_names = np.array(list("wxyz"))
    predictions = [None, *class_names[CLASSES[1:] // 2 * 2], *class_names[CLASSES]]
    table = {
        "row": [*IDS, *IDS],
        "y": [*class_names[CLASSES]] * 2,
        "m": ["a"] * ROWS + ["b"] * ROWS,
    }
    arguments = [
        save_table("t.csv", table | {"pred": predictions}),
        "--id",
        "row",
        "--model-column",
        "m",
    ]
    assert shell.values(*arguments, "--drop-missing", metric="accuracy") == {"b": 1, "a": 29 / 59}


def test_inconsistent_long_table_is_rejected(shell):
    assert "needs --id" in shell.error(save_table("t.csv", LONG_TABLE), *LONG_TABLE_OPTIONS[2:])
    assert "more than one row for 60 ids" in shell.error("t.csv", *LONG_TABLE_OPTIONS[:4])
    assert "lacks 1 id" in shell.error(save_table("t.csv", LONG_TABLE[1:]), *LONG_TABLE_OPTIONS)
    save_table("t.csv", LONG_TABLE.assign(y=LONG_TABLE["y"] ^ (np.arange(len(LONG_TABLE)) == 5)))
    assert "not what another model has" in shell.error("t.csv", *LONG_TABLE_OPTIONS)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_array_pairs_by_position_only_if_files_share_row_order(shell, suffix):
    def save_model(name, scores, rows):
        columns = {"id": np.arange(ROWS), "y": Y, "p": scores[:, 1]}
        return save_table(
            f"{name}.{suffix}", {key: column[rows] for key, column in columns.items()}
        )

    np.save("labels.npy", Y)
    np.save("c.npy", B[:, 1])
    files = [
        save_model("a", A, slice(None)),
        save_model("b", B, slice(None)),
        "--id",
        "id",
        "--score",
        "p",
    ]
    assert shell.values(*files, "--truth", "labels.npy") == EXPECTED_AUCS
    assert shell.values(*files, "c.npy") == EXPECTED_AUCS | {"c": EXPECTED_AUCS["b"]}

    save_model("b", B, slice(None, None, -1))
    assert "labels.npy has no 'id'" in shell.error(*files, "--truth", "labels.npy")
    assert "c.npy has no 'id'" in shell.error(*files, "c.npy")
    assert "c.npy has no 'id'" in shell.error("c.npy", *files)
    save_table("truth.csv", {"id": np.arange(ROWS), "y": Y})
    assert shell.values(*files, "c.npy", "--truth", "truth.csv") == EXPECTED_AUCS | {
        "c": EXPECTED_AUCS["b"]
    }


def test_labels_pair_with_long_table_only_if_models_share_row_order(shell):
    np.save("labels.npy", Y)
    frames = [pd.DataFrame({"id": IDS, "m": name, "p": COLUMNS[name]}) for name in "ab"]
    arguments = ["t.csv", "--truth", "labels.npy", "--id", "id", "--model-column", "m"]
    save_table("t.csv", pd.concat(frames).sort_index(kind="stable"))
    assert shell.values(*arguments) == EXPECTED_AUCS
    save_table("t.csv", pd.concat([frames[1][::-1], frames[0]]))
    assert "in more than one order" in shell.error(*arguments)


def test_files_join_on_integer_ids(shell):
    ids, order = rng.permutation(ROWS) * 3, rng.permutation(ROWS)
    save_table("a.parquet", {"id": ids, "y": Y, "p": A[:, 1]})
    save_table("b.parquet", {"id": ids[order], "y": Y[order], "p": B[order, 1]})
    arguments = ["a.parquet", "b.parquet", "--id", "id"]
    assert shell.values(*arguments) == EXPECTED_AUCS
    save_table("b.parquet", {"id": ids + 3, "p": B[:, 1]})
    assert "1 id ('0') that b.parquet lacks" in shell.error(*arguments)


def test_logits_option_works_with_only_decision_metrics(shell):
    np.savez("m.npz", y=CLASSES, net=LOGITS)
    values = shell.values("m.npz", "--logits", "--metric", "f1", metric="f1")
    assert values == {"net": gm.evaluate(CLASSES, LOGITS)["f1"]}


def test_classes_array_names_score_columns(shell):
    classes = np.array(["dog", "cat", "fox", "ant"])
    np.savez("m.npz", y=classes[CLASSES], net=softmax(LOGITS), classes=classes)
    assert shell.values("m.npz") == {
        "net": pytest.approx(gm.evaluate(CLASSES, softmax(LOGITS))["roc_auc"])
    }


def test_shards_pair_by_position_in_numeric_order(shell):
    np.save("labels.npy", Y)
    for index, scores in enumerate(np.split(A[:, 1], 12)):
        save_table(f"t/part-{index}.csv", {"p": scores})
    assert shell.values("t", "--truth", "labels.npy") == {"t": AREAS[0]}
    pd.DataFrame({"p": A[:, 1], "day": CLASSES}).to_parquet("days", partition_cols=["day"])
    assert "is partitioned" in shell.error("days", "--truth", "labels.npy")


def test_file_without_header_is_rejected(shell):
    np.savetxt("p.txt", A[:, 1])
    np.savetxt("y.txt", Y, "%d")
    assert "starts with data" in shell.error("p.txt", "--truth", "y.txt", "--same-order")
