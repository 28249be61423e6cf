"""Evaluate the arrays in a directory on a cluster of processes, one of which is killed mid-run."""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np

import gpumetrics as gm


def load_block_or_crash(block, directory, block_id=None):
    """Return `block`, but kill the worker at the second load of one block, in the sorting pass."""
    if block_id == (5,):
        load_count = len(list(directory.glob("load *")))
        (directory / f"load {load_count}").touch()
        if load_count == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    return block


def main(directory):
    import dask.array as da
    import distributed

    from gpumetrics.engine.dask import executor

    executor.ELEMENTS_PER_TASK = 1000
    y_true, y_score = (da.from_array(array, 500) for array in np.load(directory / "input.npy"))
    y_score = y_score.map_blocks(load_block_or_crash, directory, meta=np.zeros(0))
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    client = distributed.LocalCluster(n_workers=2, **options).get_client()
    assert client.status == "running"
    result = gm.evaluate(y_true, y_score, backend="cpu")
    (directory / "result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    # Closing a cluster while it restarts a worker can hang, so the whole process group ends here.
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
