"""The CUDA backend for host input that is too large for the GPU."""

from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.cpu.threads import split_into_blocks
from gpumetrics.backends.protocol import Backend, BinaryScores, Ranking
from gpumetrics.backends.sorted_runs import ScoreCountTable, TableRanking, compute_sorted_runs


class ChunkedBackend(CpuBackend):
    """A backend that keeps the rows on the host, and sorts them on the GPU in chunks.

    A single pass on the host is no slower than the upload would be. For a ranking, the GPU reduces
    each chunk to its distinct scores. Rankings with row indices or groups cannot be reduced that
    way, so the CPU sorts those.
    """

    name = "cuda"

    def __init__(self, device_backend: Backend, chunk_elements: int) -> None:
        self._device_backend, self._chunk_elements = device_backend, chunk_elements

    def build_ranking(
        self, binary_scores: BinaryScores, *, return_indices: bool = False
    ) -> Ranking:
        if return_indices or binary_scores.groups is not None:
            return super().build_ranking(binary_scores, return_indices=return_indices)
        tables = []
        with self._device_backend as device_backend:
            for batch in binary_scores.split_columns(self._chunk_elements):
                column_tables = [ScoreCountTable() for _ in range(batch.scores.shape[1])]
                for rows in split_into_blocks(len(batch.scores), self._chunk_elements):
                    chunk = batch._replace(
                        scores=device_backend.to_backend_array(batch.scores[rows]),
                        labels=device_backend.to_backend_array(batch.labels[rows]),
                        weights=None
                        if batch.weights is None
                        else device_backend.to_backend_array(batch.weights[rows]),
                    )
                    for table, run in zip(
                        column_tables, compute_sorted_runs(device_backend, chunk), strict=True
                    ):
                        table.add_run(run)
                tables += column_tables
        return TableRanking(tables)
