"""Validation loops over tensors, for either backend. torchmetrics has its checks off."""

import functools

import pytest

CLASSIFYING = ["accuracy", "top_5_accuracy", "f1"]
LOOPS = {
    "Mean IoU of (4, 19, 512, 512) logits": ["iou"],
    "50,000 x 1,000 logits in 256s: accuracy, top 5, F1": CLASSIFYING,
    "50,000 x 1,000 logits in 256s: those and AUC": [*CLASSIFYING, "roc_auc"],
}


@functools.cache
def generate_batches(is_segmentation, device):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    shape = (4, 19, 512, 512) if is_segmentation else (50_000, 1000)
    labels = torch.randint(shape[1], shape[:1] + shape[2:], device=device)
    logits = torch.randn(shape, device=device).scatter_(1, labels[:, None], 3, reduce="add")
    if is_segmentation:
        labels[:, :40] = 255
    return list(zip(logits.split(256), labels.split(256), strict=True))


def create_peer_collection(names, classes, ignored):
    torchmetrics = pytest.importorskip("torchmetrics")
    kinds = {
        "iou": torchmetrics.JaccardIndex,
        "accuracy": torchmetrics.Accuracy,
        "top_5_accuracy": functools.partial(torchmetrics.Accuracy, top_k=5),
        "f1": functools.partial(torchmetrics.F1Score, average="macro"),
        "roc_auc": torchmetrics.AUROC,
    }
    options = {"num_classes": classes, "ignore_index": ignored, "validate_args": False}
    return torchmetrics.MetricCollection({n: kinds[n]("multiclass", **options) for n in names})


def create_loop(work, contender, device):
    names = LOOPS[work]
    rows = generate_batches("iou" in names, device)
    ignored = 255 if "iou" in names else None
    if contender == "gpumetrics":
        metrics = pytest.importorskip("gpumetrics.pytorch").Metrics(
            names, from_logits=True, ignore_index=ignored
        )
    else:
        metrics = create_peer_collection(names, rows[0][0].shape[1], ignored)
    return functools.partial(run_epoch, metrics.to(device), rows, names)


def run_epoch(metrics, batches, names):
    metrics.reset()
    for batch in batches:
        metrics.update(*batch)
    values = metrics.compute()
    return [values[name].item() for name in names]
