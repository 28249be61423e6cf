"""Runs the Lightning example and further cases on two processes, and saves each one's results."""

import copy
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import distributed
from torch.utils.data import DataLoader, TensorDataset

import gpumetrics as gm
from gpumetrics.pytorch import ExactSampler, Metrics

# Lightning starts the other process from sys.argv, which runpy would change.
exec(Path(sys.argv[1]).read_text(), example := {"__name__": "__main__"})
rank = example["trainer"].global_rank
os.environ["RANK"] = str(rank)
accelerator = Accelerator(cpu=True)

# The scores are descending, and 3 of the first 10 rows are positive, all among the first 5.
DATASET = TensorDataset(torch.linspace(1, 0, 101), (torch.arange(101) % 50 < 3).long())


def create_exact_loader():
    return DataLoader(DATASET, 16, sampler=ExactSampler(DATASET))


def evaluate_loader(loader, names="precision@10", transform=tuple, **options):
    metrics = Metrics(names, **options)
    for batch in loader:
        metrics.update(*transform(batch))
    return metrics


def compute_floats(metrics):
    return {name: value.item() for name, value in metrics.compute().items()}


def evaluate_gathered(names="precision@10", **options):
    loader = accelerator.prepare(DataLoader(DATASET, 16))
    return evaluate_loader(loader, names, accelerator.gather_for_metrics, **options)


def compute_with_empty_process():
    metrics = Metrics(gm.Metric.from_counts("hits", lambda tp, fp, fn, tn: tp))
    if rank == 0:
        metrics.update(torch.tensor([0.9, 0.8, 0.1]), torch.tensor([1, 1, 0]))
    return compute_floats(metrics)


def compute_with_invalid_batch():
    scores = torch.tensor([0.9, torch.nan if rank else 0.1])
    return compute_floats(evaluate_loader([(scores, torch.tensor([1, 0]))], "roc_auc"))


def compute_with_ignored_labels():
    batches = [(torch.rand(2), torch.full((2,), -100))] * rank
    return evaluate_loader(batches, "f1", ignore_index=-100).compute_evaluation()


def compute_per_class_iou():
    features, labels = example["rows"][rank::2]
    batch = example["model"].network(features), labels
    metrics = evaluate_loader([batch], "iou", from_logits=True)
    evaluations = [metrics.compute_evaluation(), metrics.clone().evaluator.compute()]
    if rank == 0:  # The cached result needs no other process.
        evaluations.append(metrics.evaluator.compute())
    return [evaluation.per_class["iou"].tolist() for evaluation in evaluations]


def count_rows_of_copy():
    return copy.copy(evaluate_loader(create_exact_loader()).evaluator).compute().rows


def compute_without_tensor_collective():
    metrics = evaluate_loader(create_exact_loader())
    with mock.patch.object(distributed, "all_gather", side_effect=ValueError("all_gather")):
        return compute_floats(metrics) | {"rows": metrics.compute_evaluation().rows}


def iterate_dispatched_loader():
    """Only the main process reads the loader, so the other must not wait for it."""
    configuration = DataLoaderConfiguration(dispatch_batches=True)
    loader = Accelerator(cpu=True, dataloader_config=configuration).prepare(create_exact_loader())
    return None if rank else len(list(loader))


CASES = {
    "lightning": lambda: example["values"],
    "empty process": compute_with_empty_process,
    "invalid batch": compute_with_invalid_batch,
    "ignored labels": compute_with_ignored_labels,
    "per-class iou": compute_per_class_iou,
    "copy": count_rows_of_copy,
    "unprepared loader": compute_without_tensor_collective,
    "prepared loader": lambda: len(list(accelerator.prepare(create_exact_loader()))),
    "gathered": lambda: compute_floats(evaluate_gathered()),
    "gathered evaluation": lambda: evaluate_gathered("roc_auc").compute_evaluation().rows,
    "gathered ratio": lambda: compute_floats(evaluate_gathered("roc_auc")),
    "gathered without sync": lambda: compute_floats(evaluate_gathered(sync_on_compute=False)),
    "gathered with sync": lambda: compute_floats(evaluate_gathered(sync_on_compute=True)),
    "no sampler": lambda: compute_floats(evaluate_loader(DataLoader(DATASET, 9 + rank, True))),
    "dispatched loader": iterate_dispatched_loader,
}
results = {}
for case_name, run_case in CASES.items():
    try:
        results[case_name] = run_case()
    except ValueError as error:
        results[case_name] = str(error)
Path(f"{rank}.json").write_text(json.dumps(results))
# Gloo's threads abort a process that exits while they still hold the last exchange's tensors.
distributed.barrier()
distributed.destroy_process_group()
