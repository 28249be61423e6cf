import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torchmetrics

import gpumetrics as gm
from gpumetrics.pytorch import ExactSampler, Metrics, compute_metrics

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ["accuracy", "f1", "roc_auc", "log_loss"]
pytestmark = pytest.mark.filterwarnings("default", "error:::gpumetrics", "error:::torchmetrics")


@pytest.mark.parametrize(
    "options", [{}, {"batch_eval_metrics": True}, {"eval_do_concat_batches": False}]
)
def test_hugging_face_trainer_matches_evaluate(options):
    example = runpy.run_path(str(EXAMPLES / "token_classifier.py"))
    actual = example["evaluate"](**options)
    labels, logits = example["labels"], example["model"].eval()(example["tokens"]).logits
    expected = gm.evaluate(labels[labels >= 0], logits[labels >= 0].double().softmax(-1), NAMES)
    assert {name: actual[f"eval_{name}"] for name in NAMES} == pytest.approx(
        dict(expected), abs=1e-5
    )


def test_mean_iou_matches_torchmetrics():
    example = runpy.run_path(EXAMPLES / "segmentation.py")
    reference = torchmetrics.JaccardIndex("multiclass", num_classes=19, ignore_index=255)
    expected = reference(example["logits"], example["masks"]).item()
    assert example["metrics"].compute()["iou"].item() == pytest.approx(expected)


def test_metrics_work_in_metric_collection():
    scores, labels = torch.tensor([0.9, 0.2, 0.3], requires_grad=True), torch.tensor([1, 0, 1])
    collection = torchmetrics.MetricCollection({"a": Metrics("accuracy"), "b": Metrics("recall")})
    assert collection(scores[:2], labels[:2]) == {"accuracy": 1, "recall": 1}
    copy = collection.clone(prefix="old_")
    for _ in range(2):
        collection.update(scores[2:], labels[2:])
    assert collection.compute() == {"accuracy": 1 / 2, "recall": 1 / 3}
    assert copy.compute() == {"old_accuracy": 1, "old_recall": 1}
    assert not collection.state_dict()
    collection.reset()
    collection.update(scores[2:], labels[2:])
    assert collection.compute()["recall"] == 0


def test_sampler_repeats_no_row():
    shards = [list(ExactSampler(range(7), 3, rank)) for rank in range(3)]
    assert shards == [[0, 3, 6], [1, 4], [2, 5]]


def test_lightning_resets_logged_metrics_after_each_epoch():
    import lightning

    example = runpy.run_path(str(EXAMPLES / "lightning_validation.py"))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    for rows in example["rows"][:300], example["rows"][300:]:
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*rows), 100)
        (values,) = trainer.validate(example["model"], loader, verbose=False)
        expected = gm.evaluate(rows[1], example["model"].network(rows[0]), NAMES, from_logits=True)
        assert values == pytest.approx(dict(expected), abs=1e-6)


def test_copy_does_not_share_state_with_original():
    first = Metrics("accuracy", from_logits=True, ignore_index=-100)
    collection = torchmetrics.MetricCollection({"a": first, "b": pickle.loads(pickle.dumps(first))})
    collection.update(torch.eye(3), torch.tensor([0, 1, 2]))
    collection.update(torch.eye(3), torch.tensor([1, 2, 0]))
    assert list(collection.compute().values()) == [0.5, 0.5]
    assert first(torch.eye(3), torch.full((3,), -100))["accuracy"].isnan()
    (other := Metrics("accuracy", from_logits=True, ignore_index=-100)).update(
        torch.eye(6)[:2, :3], torch.tensor([0, 1])
    )
    first.merge_state(other)
    assert first.compute() == {"accuracy": 5 / 8}


def test_compute_metrics_accepts_preprocessed_predictions():
    accuracy = compute_metrics("accuracy")
    tokens = torch.tensor([[0, 1, 1], [1, 0, 0]]), torch.tensor([[0, 1, 0], [1, 1, -100]])
    assert accuracy(tokens) == {"accuracy": 0.6}
    assert accuracy((torch.tensor([False, False, True]), [0, 0, 1])) == {"accuracy": 1}


def test_causal_language_model_requires_next_token():
    labels = torch.arange(40).reshape(2, 20)
    logits = torch.eye(50)[labels + 1]
    with pytest.raises(ValueError, match="next_token=True"):
        compute_metrics("accuracy")((logits, labels))
    assert compute_metrics("accuracy", next_token=True)((logits, labels)) == {"accuracy": 1}


@pytest.mark.parametrize("reuses_loader", [False, True], ids=["new loader", "reused loader"])
def test_abandoned_evaluation_does_not_count_in_next_one(tmp_path, reuses_loader):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, inputs, labels):
            if inputs.isnan().any():
                raise RuntimeError("out of memory")
            return {"loss": inputs.sum(), "logits": 4 * inputs}

    arguments = TrainingArguments(
        tmp_path,
        use_cpu=True,
        report_to=[],
        batch_eval_metrics=True,
        per_device_eval_batch_size=2,
    )
    inputs = torch.empty(6, 3)
    dataset = [{"inputs": inputs[index], "labels": index % 3} for index in range(6)]
    trainer = Trainer(
        Model(1, 1), arguments, eval_dataset=dataset, compute_metrics=compute_metrics("accuracy")
    )
    if reuses_loader:  # as with dataloader_persistent_workers=True
        loader = trainer.get_eval_dataloader()
        trainer.get_eval_dataloader = lambda _: loader
    for _ in range(2):
        inputs[:] = torch.eye(3)[[1, 2, 0, 1, 2, 0]]
        inputs[-1] = torch.nan
        with pytest.raises(RuntimeError, match="out of memory"):
            trainer.evaluate()
        inputs[:] = torch.eye(3)[[1, 1, 2, 0, 1, 2]]
        assert trainer.evaluate()["eval_accuracy"] == 5 / 6


def test_compute_metrics_accumulates_batches_outside_trainer():
    accuracy = compute_metrics("accuracy")
    assert accuracy((torch.eye(3), torch.tensor([1, 2, 0])), compute_result=False) == {}
    assert accuracy((torch.eye(3), torch.tensor([0, 1, 2]))) == {"accuracy": 0.5}
    with pytest.raises(ValueError, match="ignore_index=-100"):
        accuracy((torch.eye(3), torch.full((3,), -100)))


@pytest.mark.parametrize("options", [{"num_replicas": 2}, {"rank": 1}])
def test_sampler_rejects_partial_options_without_process_group(options):
    with pytest.raises(ValueError, match=r"num_replicas=.*rank=|rank=.*num_replicas="):
        list(ExactSampler(range(5), **options))


@pytest.mark.parametrize(
    "predictions",
    [[0, 0, 0, 1], [False, False, False, True], [0.0, 0.0, 0.0, 1.0], [[0.9, 0.1]] * 3 + [[0, 1]]],
    ids=["integers", "bools", "floats", "softmax"],
)
def test_labels_and_class_probabilities_are_not_read_as_logits(predictions):
    batch = torch.tensor(predictions), torch.tensor([0, 0, 0, 1])
    assert compute_metrics("accuracy")(batch) == {"accuracy": 1}
    assert Metrics("accuracy", from_logits=True)(*batch) == {"accuracy": 1}


@pytest.mark.parametrize("repeat_count", [1, 20])
@pytest.mark.parametrize("shape", [(-1,), (-1, 2)], ids=["binary", "multilabel"])
def test_sigmoid_outputs_ask_for_from_logits(shape, repeat_count):
    scores, labels = torch.tensor([0.1, 0.2, 0.3, 0.9]), torch.tensor([0.0, 0.0, 0.0, 1.0])
    batch = [values.repeat(repeat_count).reshape(shape) for values in (scores, labels)]
    with pytest.raises(ValueError, match="from_logits=False"):
        compute_metrics("accuracy")(batch)
    assert compute_metrics("accuracy", from_logits=False)(batch) == {"accuracy": 1}
    assert compute_metrics("roc_auc_micro" if shape[1:] else "roc_auc")(batch).popitem()[1] == 1


def test_later_batch_shows_that_scores_are_logits():
    accuracy, labels = compute_metrics("accuracy"), torch.tensor([0, 1])
    first_batch = torch.tensor([0.1, 0.9]), labels
    accuracy(first_batch, compute_result=False)
    assert accuracy((torch.tensor([-2.0, 2.0]), labels)) == {"accuracy": 0.75}
    assert compute_metrics("accuracy", from_logits=True)(first_batch) == {"accuracy": 0.5}
