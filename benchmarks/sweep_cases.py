"""What the sweep times: every public function on plain input, and the main ones on odd input."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas
import safetensors.numpy

import gpumetrics as gm
from benchmarks import peers

# A matrix has as many cells as a column has rows.
CLASSES = 10


class Case(NamedTuple):
    function: str
    input: str
    make: Callable  # from a generator and the rows, the arguments
    options: dict = {}  # noqa: RUF012
    rivals: dict = {}  # noqa: RUF012
    is_one_pass: bool = False
    by_row: Callable = lambda rng, rows: {}  # the arguments that have a value for each row

    def __str__(self):
        options = ", ".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.function}({options}) on {self.input}"


def generate_binary(rng, rows, positive_rate=0.3):
    y_true = rng.random(rows) < positive_rate
    y_true[:2] = True, False
    return y_true, (1 / (1 + np.exp(rng.normal(-1.0 * y_true, 1.3)))).astype(np.float32)


def generate_labels(rng, rows, classes=CLASSES):
    y_true = rng.integers(0, min(classes, rows // 3), rows)
    return y_true, np.where(rng.random(rows) < 0.7, y_true, rng.permutation(y_true))


def generate_class_scores(rng, rows, classes=CLASSES):
    rows = max(rows // classes, 2 * classes)
    scores = rng.random((rows, classes), np.float32)
    return rng.permutation(rows) % classes, scores / scores.sum(axis=1, keepdims=True)


def generate_label_scores(rng, rows):
    y_true, scores = generate_class_scores(rng, rows)
    return (np.eye(CLASSES, dtype=bool)[y_true] | np.eye(CLASSES, dtype=bool)[y_true - 3]), scores


def generate_label_sets(rng, rows):
    y_true, scores = generate_label_scores(rng, rows)
    return y_true, scores > 0.1


def transform_scores(make, truth=lambda y: y, predictions=lambda p: p):
    def remake(rng, rows):
        y_true, y_pred = make(rng, rows)
        return truth(y_true), predictions(y_pred)

    return remake


def add_weights(make):
    def remake(rng, rows):
        y_true, y_pred = make(rng, rows)
        return y_true, y_pred, rng.random(len(y_true))

    return remake


def as_type(dtype):
    return lambda values: values.astype(dtype)


def convert_to_text(codes):
    return np.char.add("class ", np.arange(codes.max() + 1).astype(str))[codes.astype(int)]


def spread_over_float_range(scores):
    return np.where(np.arange(len(scores)) % 2, -1, 1) * 10.0 ** (scores.astype(float) * 600 - 300)


def list_containers():
    constructors = {"lists": np.ndarray.tolist}
    for name, constructor in [
        ("pandas", "Series"),
        ("polars", "Series"),
        ("pyarrow", "array"),
        ("torch", "from_numpy"),
    ]:
        if importlib.util.find_spec(name):
            constructors[name] = getattr(importlib.import_module(name), constructor)
    return constructors


SCORES = {
    "float16": transform_scores(generate_binary, predictions=as_type("f2")),
    "float64": transform_scores(generate_binary, as_type("i8"), as_type("f8")),
    "float labels": transform_scores(generate_binary, as_type("f8")),
    "int8 scores": transform_scores(generate_binary, predictions=lambda s: (s * 100).astype("i1")),
    "int64 scores": transform_scores(
        generate_binary, predictions=lambda s: (s * 1e15).astype("i8")
    ),
    "rare positives": functools.partial(generate_binary, positive_rate=0.001),
    "heavy ties": transform_scores(generate_binary, predictions=lambda s: s.round(2)),
    "mostly zeros": transform_scores(generate_binary, predictions=lambda s: s * (s > 0.7)),
    "sorted scores": transform_scores(generate_binary, predictions=np.sort),
    "constant scores": transform_scores(generate_binary, predictions=np.ones_like),
    "the float range": transform_scores(generate_binary, predictions=spread_over_float_range),
    "strides": transform_scores(
        generate_binary, predictions=lambda s: np.stack([s] * 3, axis=1)[:, 1]
    ),
    "weights": add_weights(generate_binary),
}
LABELS = {
    **{
        f"{k:,} classes": functools.partial(generate_labels, classes=k)
        for k in (2, 10, 300, 10_000)
    },
    "uint8": transform_scores(generate_labels, as_type("u1"), as_type("u1")),
    "floats": transform_scores(generate_labels, as_type("f8"), as_type("f8")),
    "sparse ids": transform_scores(generate_labels, lambda y: y << 40, lambda y: y << 40),
    "strings": transform_scores(generate_labels, convert_to_text, convert_to_text),
    "objects": transform_scores(
        transform_scores(generate_labels, convert_to_text, convert_to_text),
        as_type(object),
        as_type(object),
    ),
    "weights": add_weights(generate_labels),
}
MATRICES = {
    **{f"{k:,} classes": functools.partial(generate_class_scores, classes=k) for k in (3, 10, 300)},
    "column-major": transform_scores(generate_class_scores, predictions=np.asfortranarray),
    "weights": add_weights(generate_class_scores),
}
MACRO, SAMPLES = {"average": "macro"}, {"average": "samples"}


def build_frame(y_true, y_score):
    return pandas.DataFrame({"y": y_true, "score": y_score})


def write_workbook(path, y_true, y_score):
    """A sheet has at most a million rows, and takes minutes to write."""
    build_frame(y_true, y_score)[:100_000].to_excel(path, index=False)


def write_tensors(path, y_true, y_score):
    torch = importlib.import_module("torch")
    torch.save({"y": torch.from_numpy(y_true), "score": torch.from_numpy(y_score)}, path)


WRITERS = {
    "csv": lambda path, *rows: build_frame(*rows).to_csv(path, index=False),
    "csv.gz": lambda path, *rows: build_frame(*rows).to_csv(path, index=False),
    "jsonl": lambda path, *rows: build_frame(*rows).to_json(path, orient="records", lines=True),
    "parquet": lambda path, *rows: build_frame(*rows).to_parquet(path),
    "feather": lambda path, *rows: build_frame(*rows).to_feather(path),
    "npz": lambda path, y, score: np.savez(path, y=y, score=score),
    "safetensors": lambda path, y, score: safetensors.numpy.save_file({"y": y, "s": score}, path),
    "pt": write_tensors,
    "xlsx": write_workbook,
}
METRICS = [
    *("roc_auc", "average_precision", "ks", "break_even", "f1", "mcc", "log_loss", "brier"),
    *("calibration_error", "calibration_ratio", "calibration_slope", "calibration_intercept"),
    *("recall@fpr=0.01", "precision@recall=0.8", "precision@50", "lift@10%", "roc_auc@fpr=0.1"),
    *("cost@fp=1,fn=9", "net_benefit@threshold=0.2"),
    gm.Metric.from_counts("profit", lambda tp, fp, fn, tn: 5 * tp - fp),
    gm.Metric.from_rows("miss", lambda y, p: abs(y - p)),
]
OF_QUERIES = ["ndcg", "ndcg@10", "mrr", "hit_rate@3", "map", "precision@5", "group_roc_auc"]
BESIDE_A_SORT = {"np.sort": lambda _, scores, __: lambda: np.sort(scores, axis=0)}


def generate_codes(name, size=None, count=None, convert=lambda values: values):
    """An argument with so many rows for each value, or with so many values."""
    return lambda rng, rows: {name: convert(rng.integers(0, count or rows // size + 1, rows))}


def engine_cases():
    """`evaluate`, `compare` and `Evaluator` have no peer, so a bare sort is their measure."""
    case = functools.partial(Case, rivals=BESIDE_A_SORT)
    for function in "evaluate", "compare", "Evaluator":
        for metric in METRICS:
            yield case(function, "float32", generate_binary, {"metrics": metric})
        for metric in OF_QUERIES[: 2 if function == "Evaluator" else None]:
            yield case(
                function,
                "queries",
                generate_binary,
                {"metrics": metric},
                by_row=generate_codes("queries", 20),
            )
        for name in "float16", "float64", "rare positives", "heavy ties", "weights":
            yield case(function, name, SCORES[name])
        logits = {"from_logits": True}
        yield case(
            function, "logits", transform_scores(generate_binary, predictions=np.log), logits
        )
        for name in "3 classes", "300 classes":
            yield case(function, name, MATRICES[name])
            yield case(function, f"logits of {name}", MATRICES[name], logits)
        padded = transform_scores(generate_class_scores, lambda y: np.where(y == 3, -100, y))
        yield case(function, "padding", padded, logits | {"ignore_index": -100})
        yield case(function, "label scores", generate_label_scores)
    for name, by_row in {
        "20 groups": generate_codes("by", count=20),
        "groups of 50": generate_codes("by", 50),
        "groups in text": generate_codes("by", count=20, convert=convert_to_text),
        "clusters of 5": generate_codes("clusters", 5),
        "clusters in text": generate_codes("clusters", 5, convert=convert_to_text),
        "10 folds": generate_codes("folds", count=10),
    }.items():
        yield case("compare", name, generate_binary, by_row=by_row)
    yield case("compare", "float32", generate_binary, {"n_resamples": 20})
    yield case("evaluate on Dask", "float32", generate_binary)
    yield case("compare on Dask", "float32", generate_binary)
    yield case("gains_table", "float32", generate_binary)
    yield case("best_threshold", "float32", generate_binary, {"cost_fp": 1, "cost_fn": 9})
    yield case("calibration_error", "float32", generate_binary, {"strategy": "quantile"})
    for function in "d2_log_loss_score", "d2_brier_score":
        yield Case(function, "float32", generate_binary)
    yield Case("hinge_loss", "float32", generate_binary, is_one_pass=True)
    for function in "ndcg_score", "dcg_score", "coverage_error", "label_ranking_loss":
        yield Case(function, "label scores", generate_label_scores)


def all_cases():
    auc_rivals = {name: peers.ROC_AUC[name] for name in ("scors", "rapidstats")}
    precision_rivals = {
        name: lambda y, s, _, name=name: peers.AVERAGE_PRECISION[name](y, s)
        for name in ("scors", "rapidstats")
    }
    matrix_rivals = {
        "torchmetrics": lambda y, p, _: peers.CONFUSION_MATRIX["torchmetrics"](
            y, p, int(y.max()) + 1
        )
    }
    for name, make in {"float32": generate_binary, **SCORES}.items():
        yield Case("roc_auc_score", name, make, rivals=auc_rivals)
        yield Case(
            "average_precision_score",
            name,
            make,
            rivals={} if name == "weights" else precision_rivals,
        )
        yield Case("roc_curve", name, make)
    yield Case("roc_auc_score", "string labels", transform_scores(generate_binary, convert_to_text))
    yield Case("roc_auc_score", "float32", generate_binary, {"max_fpr": 0.1})
    for name, convert in list_containers().items():
        yield Case("roc_auc_score", name, transform_scores(generate_binary, convert, convert))
        yield Case("f1_score", name, transform_scores(generate_labels, convert, convert), MACRO)
    for name, make in LABELS.items():
        is_plain = name.endswith("classes")
        yield Case("confusion_matrix", name, make, rivals=matrix_rivals if is_plain else {})
        yield Case("f1_score", name, make, MACRO)
    for name, make in MATRICES.items():
        yield Case("roc_auc_score", name, make, {"multi_class": "ovr"})
        yield Case("log_loss", name, make)
        yield Case("top_k_accuracy_score", name, make)
    yield Case("roc_auc_score", "10 classes", generate_class_scores, {"multi_class": "ovo"})

    for function in (
        "accuracy_score",
        "zero_one_loss",
        "hamming_loss",
        "balanced_accuracy_score",
        "matthews_corrcoef",
        "cohen_kappa_score",
        "multilabel_confusion_matrix",
        "precision_recall_fscore_support",
        "classification_report",
    ):
        yield Case(function, "10 classes", generate_labels)
    for function in ("precision_score", "recall_score", "jaccard_score", "specificity_score"):
        yield Case(function, "10 classes", generate_labels, MACRO)
    yield Case("fbeta_score", "10 classes", generate_labels, {"beta": 2, **MACRO})
    yield Case("class_likelihood_ratios", "2 classes", LABELS["2 classes"])
    for function in (
        "precision_recall_curve",
        "det_curve",
        "confusion_matrix_at_thresholds",
        "log_loss",
        "brier_score_loss",
        "break_even_point",
        "ks_statistic",
        "calibration_error",
        "metrics_at_thresholds",
        "best_threshold",
        "evaluate",
        "compare",
        "grouped_roc_auc_score",
    ):
        yield Case(function, "float32", generate_binary)
    yield Case("Evaluator", "float32", generate_binary)
    yield from (Case("gpumetrics compare", kind, generate_binary) for kind in WRITERS)
    yield from engine_cases()
    yield Case("brier_score_loss", "10 classes", generate_class_scores)
    yield Case("evaluate", "10 classes", generate_class_scores)
    for options in (MACRO, SAMPLES, {"average": "micro"}):
        yield Case("f1_score", "label sets", generate_label_sets, options)
        yield Case("roc_auc_score", "label scores", generate_label_scores, options)
        yield Case("average_precision_score", "label scores", generate_label_scores, options)
    yield Case("accuracy_score", "label sets", generate_label_sets)
    for dtype in ("f4", "f8"):
        floats = transform_scores(generate_binary, as_type(dtype), as_type(dtype))
        yield Case("mean_squared_error", np.dtype(dtype).name, floats, is_one_pass=True)
    points = transform_scores(SCORES["float64"], lambda y: np.arange(len(y), dtype=float))
    yield Case("auc", "float64", points, is_one_pass=True)
