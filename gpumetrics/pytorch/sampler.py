"""A distributed sampler that does not pad, so that each row is evaluated once."""

import inspect
import traceback
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import distributed

from gpumetrics.exceptions import InputError


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


class ExactSampler(torch.utils.data.DistributedSampler[int]):
    """A `DistributedSampler` that gives each row to exactly one process, in order.

    The base class pads the shards to equal length with repeated rows, which would count twice. Do
    not pass its loader to Accelerate's `prepare`, which would shard the rows again.

    Parameters
    ----------
    dataset : sized
        The rows to distribute.
    num_replicas, rank : int, optional
        By default, those of `torch.distributed` at the time of each iteration.

    Examples
    --------
    >>> list(ExactSampler(range(5), num_replicas=2, rank=1))
    [1, 3]
    """

    def __init__(
        self, dataset: Sized, num_replicas: int | None = None, rank: int | None = None
    ) -> None:
        data: Any = dataset
        # The base class only validates these two values. `_get_indices` resolves the actual ones.
        super().__init__(data, num_replicas or (rank or 0) + 1, rank or 0, shuffle=False)
        self._row_count, self._requested_replicas, self._requested_rank = (
            len(dataset),
            num_replicas,
            rank,
        )

    def _get_indices(self) -> range:
        # A loader may be created before the process group is initialized.
        replica_count, rank = self._requested_replicas, self._requested_rank
        if replica_count is None:
            replica_count = distributed.get_world_size() if is_distributed() else 1
        if rank is None:
            rank = distributed.get_rank() if is_distributed() else 0
        return range(rank, self._row_count, replica_count)

    def __iter__(self) -> Iterator[int]:
        indices = self._get_indices()
        if indices.step > 1 and self._requested_rank is None and not is_distributed():
            raise InputError(
                "missing_rank",
                "ExactSampler received num_replicas={replica_count} and rank=None, but "
                "torch.distributed is not initialized. Pass rank, or call init_process_group.",
                replica_count=indices.step,
            )
        if indices.start >= indices.step:
            raise InputError(
                "rank_out_of_range",
                "rank={rank} is not below num_replicas={replica_count}. Pass both "
                "num_replicas and rank to ExactSampler, or neither.",
                rank=indices.start,
                replica_count=indices.step,
            )
        if indices.step > 1 and _is_sharded_by_accelerate():
            raise InputError(
                "sharded_twice",
                "ExactSampler gives this process 1/{replica_count} of the rows, and the loader "
                "from accelerator.prepare() shards them again, so most rows would be skipped. "
                "Do not prepare this loader: iterate it directly, and move each batch to "
                "accelerator.device.",
                replica_count=indices.step,
            )
        return iter(indices)

    def __len__(self) -> int:
        return len(self._get_indices())


def _is_sharded_by_accelerate() -> bool:
    """Return whether one of Accelerate's sharding wrappers is iterating the caller.

    A wrapper leaves no trace on the sampler that it wraps, so only the call stack shows it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            wrapper = frame.f_locals.get("self")
            # DataLoaderDispatcher has the count in its `state`.
            if getattr(getattr(wrapper, "state", wrapper), "num_processes", 1) > 1:
                return True
    return False
