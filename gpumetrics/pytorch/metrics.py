"""An `Evaluator` as a metric of torchmetrics."""

import copy
from typing import Any, Self

import torch
import torchmetrics
from torch import distributed

from gpumetrics.api.evaluator import Evaluator
from gpumetrics.api.results import Evaluation
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.options import validate_choice
from gpumetrics.public_types import ArrayLike, MetricNames
from gpumetrics.pytorch.distributed import DistributedEvaluator, SyncOptions
from gpumetrics.pytorch.sampler import is_distributed

LOOP_DEFAULTS: dict[str, Any] = {"defer_checks": True, "curves": False}


class Metrics(torchmetrics.Metric):
    """A `torchmetrics.Metric` over an `Evaluator`, whose `compute` returns a dict of tensors.

    `compute` merges the rows of all processes exactly, so each must call it.

    Parameters
    ----------
    metrics : str, Metric or iterable of them, optional
        As in `evaluate`.
    prefix : str, default ""
        The prefix of each key of the result.
    sync_on_compute : bool, optional
        Whether to merge across processes. By default they are merged, but it is an error if they
        appear to hold the same rows and counting those repeatedly would change the result.
    process_group : optional
        The processes to merge. By default, all.
    **options
        The options of `Evaluator`. Here `defer_checks` is on by default, and `curves` is off.

    Examples
    --------
    >>> metrics = Metrics(["accuracy"], from_logits=True, ignore_index=-100)
    >>> metrics.update(torch.eye(3)[[0, 1, 2]], torch.tensor([0, 2, -100]))
    >>> metrics.compute()
    {'accuracy': tensor(0.5000, dtype=torch.float64)}
    """

    is_differentiable = False
    full_state_update = False

    def __init__(
        self,
        metrics: MetricNames | None = None,
        *,
        prefix: str = "",
        sync_on_compute: bool | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        if unsupported := options.keys() & {"num_classes", "num_labels", "average", "top_k"}:
            raise TypeError(
                f"Metrics takes no {unsupported.pop()}. The shapes give the classes, and a name "
                "gives the rest, as in 'f1_micro' or 'top_5_accuracy'."
            )
        validate_choice("sync_on_compute", sync_on_compute, (None, False, True))
        super().__init__(
            process_group=process_group,
            distributed_available_fn=_is_state_sync_enabled,
            compute_with_cache=False,  # The evaluator caches, under its lock.
        )
        self.sync_on_compute: Any = sync_on_compute
        self.prefix = prefix
        self._input_device: torch.device | None = None  # of the latest CUDA predictions
        self.evaluator = DistributedEvaluator(
            Evaluator(metrics, **LOOP_DEFAULTS | options), self._get_sync_options
        )
        metric_names = self.evaluator._get_options()["metrics"] or ()
        self._scalar_metrics = torch.nn.ModuleList(
            _ScalarMetric(self, prefix + name) for name in metric_names
        )
        self._set_identity()

    def _set_identity(self) -> None:
        """Add a unique state, since a MetricCollection groups metrics whose states are close."""
        self.add_state(
            "identity", torch.tensor(list(id(self).to_bytes(8)), device=self.device), "max"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.evaluator = DistributedEvaluator(self.evaluator, self._get_sync_options)
        self._set_identity()

    def __copy__(self) -> Self:
        """Return a deep copy, since a shallow one would share the evaluator's buffers."""
        return copy.deepcopy(self)

    def _get_sync_options(self) -> SyncOptions | None:
        if self.sync_on_compute not in (None, True) or not is_distributed():
            return None
        group = self.process_group or distributed.group.WORLD
        devices = getattr(group, "bound_device_id", None), self.device, self._input_device
        cuda_devices = (device for device in devices if device and device.type == "cuda")
        return SyncOptions(
            group, next(cuda_devices, None), detects_duplicates=self.sync_on_compute is None
        )

    def items(self) -> list[tuple[str, Any]]:
        """Return each key with a scalar metric of its value, as Lightning's `log_dict` requires."""
        if not self._scalar_metrics:
            raise InputError(
                "unnamed_metrics",
                "Metrics was created with metrics=None. To log Metrics itself, name its metrics.",
            )
        return [(str(metric.key), metric) for metric in self._scalar_metrics]

    def update(
        self,
        preds: ArrayLike,
        target: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        queries: ArrayLike | None = None,
    ) -> None:
        """Add a batch. As in torchmetrics, the predictions come first."""
        self.evaluator.update(target, preds, sample_weight, queries=queries)
        if isinstance(preds, torch.Tensor) and preds.is_cuda and preds.device != self._input_device:
            self._input_device = preds.device

    def forward(self, preds: ArrayLike, target: ArrayLike, *args: Any, **kwargs: Any) -> Any:
        """Add a batch and return its metric values, under the task that all rows so far show.

        This waits for the GPU.
        """
        self.update(preds, target, *args, **kwargs)
        values = self.evaluator.evaluate_batch(target, preds, *args, **kwargs)
        if values is None:
            values = dict.fromkeys(self.evaluator._get_options()["metrics"] or (), torch.nan)
        self._forward_cache: Any = (tensors := self._to_tensors(values))
        for metric in self._scalar_metrics:
            metric._forward_cache = tensors[str(metric.key)]
        return tensors

    def compute(self) -> dict[str, torch.Tensor]:
        """Return the value of each metric over all rows so far, keyed by name."""
        return self._to_tensors(self.evaluator.compute_values())

    def compute_evaluation(self) -> Evaluation:
        """Compute the full result of the rows of all processes. Each process must call it.

        Returns
        -------
        Evaluation
            What `evaluate` would return, with `per_class`, `confusion_matrix` and `notes`.
        """
        return self.evaluator.compute()

    def reset(self) -> None:
        """Discard all rows."""
        super().reset()
        self.evaluator.reset()

    def merge_state(self, incoming_state: Any) -> None:
        """Add the rows of another `Metrics` with the same options."""
        is_metrics = isinstance(incoming_state, Metrics)
        self.evaluator.merge(incoming_state.evaluator if is_metrics else incoming_state)

    def persistent(self, mode: bool = False) -> None:
        """Raise if `mode` is true, since the rows are never part of a checkpoint."""
        if mode:
            raise InputError(
                "persistent_unsupported",
                "The rows of Metrics cannot be saved in a state_dict. Leave persistent mode off.",
            )

    def _to_tensors(self, values: dict[str, float]) -> dict[str, torch.Tensor]:
        # Apple's GPUs have no float64.
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        return {
            self.prefix + name: torch.tensor(value, dtype=dtype, device=self.device)
            for name, value in values.items()
        }


class _ScalarMetric(torchmetrics.Metric):
    """One value of a `Metrics`. Lightning computes and resets a logged metric, as a scalar."""

    full_state_update = False

    def __init__(self, parent: Metrics, key: str) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        self.key = key
        self._parent_holder = (parent,)  # The tuple stops PyTorch from registering a submodule.

    @property
    def _parent(self) -> Metrics:
        return self._parent_holder[0]

    @property
    def update_called(self) -> bool:
        return self._parent.update_called

    def update(self) -> None:
        raise TypeError(f"{self.key!r} is one value of a Metrics. Call update() on that Metrics.")

    def compute(self) -> torch.Tensor:
        return self._parent.compute()[self.key]

    def reset(self) -> None:
        super().reset()
        self._parent.reset()


def _is_state_sync_enabled() -> bool:
    """Stop torchmetrics from all-gathering `identity`, which NCCL cannot send from the CPU."""
    return False
