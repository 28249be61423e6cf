"""The `compute_metrics` of Hugging Face's `Trainer`."""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpumetrics.api.evaluator import Evaluator
from gpumetrics.api.results import Evaluation
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.prediction_format import are_non_logits
from gpumetrics.public_types import MetricNames
from gpumetrics.pytorch.metrics import LOOP_DEFAULTS

# The ends of a few sequences are enough to tell whether a model predicts each token's successor.
_SAMPLE_TOKEN_COUNT, _MIN_MATCH_COUNT = 256, 8


def compute_metrics(
    metrics: MetricNames | None = None, *, next_token: bool | None = None, **options: Any
) -> Callable[..., dict[str, float]]:
    """Return the `compute_metrics` of a `Trainer`, with or without `batch_eval_metrics`.

    Parameters
    ----------
    metrics : str, Metric or iterable of them, optional
        As in `evaluate`.
    next_token : bool, optional
        Whether each prediction is for the next position's label, as in a causal language model. By
        default it is not, and predictions that clearly match the next labels raise an error.
    **options
        The options of `Evaluator`. Here `ignore_index` defaults to -100, and `from_logits` to true
        for float predictions. Binary or multilabel scores that all lie in [0, 1] need it set.

    Returns
    -------
    callable
        A function from an `EvalPrediction` to the value of each metric, keyed by name.

    Examples
    --------
    >>> compute_metrics("accuracy")((torch.eye(3), torch.tensor([0, 2, -100])))
    {'accuracy': 0.5}
    """
    options = LOOP_DEFAULTS | {"ignore_index": -100} | options
    Evaluator(metrics, **options)  # Validates the options now, and not after an epoch.
    pending = _PendingEvaluators()

    def evaluate_prediction(prediction: Any, compute_result: bool = True) -> dict[str, float]:
        # It is removed, so that the evaluation after an error starts with no rows.
        evaluator = pending.pop_evaluator()
        for scores, labels in _iterate_batches(*tuple(prediction)[:2]):
            has_classes = scores.shape[:-1] == labels.shape
            are_tokens = labels.ndim == 2 and not labels.is_floating_point()
            if evaluator is None:
                if next_token is None and are_tokens:
                    _validate_token_alignment(scores, labels)
                defaults: dict[str, Any] = {"from_logits": scores.is_floating_point()}
                if has_classes:
                    defaults["class_axis"] = -1
                evaluator = Evaluator(metrics, **defaults | options)
            if next_token:
                labels = labels.roll(-1, dims=-1)
                labels[..., -1] = options["ignore_index"]
            # A multilabel model's labels are floats, so these are a predicted class for each token.
            if are_tokens and not (scores.is_floating_point() or has_classes or "task" in options):
                scores, labels = scores.flatten(), labels.flatten()
            evaluator.update(labels, scores)
        assert evaluator is not None
        if compute_result:
            evaluation = evaluator.compute()
            if "from_logits" not in options:
                _validate_assumed_logits(evaluator, evaluation)
            return dict(evaluation)
        pending.store_evaluator(evaluator)
        return {}

    return evaluate_prediction


def _validate_assumed_logits(evaluator: Evaluator, evaluation: Evaluation) -> None:
    """Raise if scores that were read as logits by default may be a sigmoid's output."""
    state = evaluator._state
    summary, options = state.summary, state.settings.options
    if summary is None or not summary.may_be_probabilities or options.metric_needs == "ranking":
        return
    is_softmax = summary.column_count > 1 and evaluation.task != "multilabel"
    if not (is_softmax or are_non_logits(summary, options, state.count_label_pairs)):
        raise InputError(
            "ambiguous_logits",
            "All predictions lie between {minimum:.4g} and {maximum:.4g}, so they "
            "may be probabilities or logits. Pass from_logits=False to compute_metrics for "
            "probabilities, or from_logits=True for logits.",
            minimum=summary.min_score,
            maximum=summary.max_score,
        )


class _PendingEvaluators:
    """The evaluators that await more batches, keyed by the iteration of a loader that feeds them.

    The `Trainer` signals the last batch of an evaluation but not the first. Without this key, the
    rows of an evaluation that an exception ended would count in the next one.
    """

    def __init__(self) -> None:
        self._by_loader: weakref.WeakKeyDictionary[Any, tuple[int, Evaluator]]
        self._by_loader = weakref.WeakKeyDictionary()
        self._outside_trainer: Evaluator | None = None

    def pop_evaluator(self) -> Evaluator | None:
        loader, iteration = _get_active_iteration()
        evaluator, self._outside_trainer = self._outside_trainer, None
        if loader is None or loader not in self._by_loader:
            return evaluator
        stored_iteration, evaluator = self._by_loader.pop(loader)
        return evaluator if stored_iteration == iteration else None

    def store_evaluator(self, evaluator: Evaluator) -> None:
        loader, iteration = _get_active_iteration()
        # At a loader's last batch the Trainer requests the result, so this is another caller.
        if loader is None or loader.end_of_dataloader:
            self._outside_trainer = evaluator
        else:
            self._by_loader[loader] = iteration, evaluator


def _get_active_iteration() -> tuple[Any, int]:
    """Return the loader that Accelerate is iterating, or None, and its unfinished iterations.

    Accelerate lists a loader when an iteration starts and removes it when one completes, so the
    count increases after each abandoned iteration.
    """
    if (accelerate_state := sys.modules.get("accelerate.state")) is None:
        return None, 0
    loaders = accelerate_state.GradientState().dataloader_references
    return loaders[-1], loaders.count(loaders[-1])


def _iterate_batches(outputs: Any, labels: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the scores and the labels of each batch.

    `outputs` and `labels` may be lists of batches. In a tuple of outputs, the logits come first.
    """
    if isinstance(labels, list) and all(
        len(getattr(batch_labels, "shape", ())) for batch_labels in labels
    ):
        for batch in zip(outputs, labels, strict=True):
            yield from _iterate_batches(*batch)
    elif isinstance(labels, tuple):
        raise InputError(
            "multiple_label_tensors",
            "The model has {label_count} kinds of labels. Pass on one, with its logits.",
            label_count=len(labels),
        )
    else:
        scores = outputs[0] if isinstance(outputs, tuple) else outputs
        yield torch.as_tensor(scores), torch.as_tensor(labels)


def _validate_token_alignment(scores: torch.Tensor, labels: torch.Tensor) -> None:
    """Raise if a sample of the predictions matches the next labels far better than `labels`."""
    if scores.shape[:2] != labels.shape or (scores.ndim == 2 and scores.is_floating_point()):
        return
    window = (
        slice(_SAMPLE_TOKEN_COUNT // min(labels.shape[1], 32)),
        slice(-_SAMPLE_TOKEN_COUNT, None),
    )
    predicted = scores[window] if scores.ndim == 2 else scores[window].argmax(-1)
    sampled_labels = labels[window].to(predicted.device)
    match_count, next_match_count = (
        int((predicted == sampled_labels).sum()),
        int((predicted[:, :-1] == sampled_labels[:, 1:]).sum()),
    )
    if next_match_count > 3 * match_count + _MIN_MATCH_COUNT:
        raise InputError(
            "next_token_predictions",
            "The predictions fit each label's successor far better than the label, as a causal "
            "language model's do. Pass next_token=True, or False to score them as they are.",
        )
