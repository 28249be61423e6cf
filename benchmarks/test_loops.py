"""Validation loops and 16-bit scores, on the CPU."""

import functools

import ml_dtypes
import pytest

import gpumetrics as gm
from benchmarks import data, loops


@pytest.mark.parametrize("contender", ["gpumetrics", "torchmetrics"])
@pytest.mark.parametrize("work", loops.LOOPS)
def test_loops(race, work, contender):
    race(work, contender, loops.create_loop(work, contender, "cpu"))


@pytest.mark.parametrize("contender", ["gpumetrics", "float32"])
@pytest.mark.parametrize("weighted", [False, True])
def test_bfloat16(race, weighted, contender):
    y_true, y_score, weights = data.generate_binary(10**7)
    y_score = y_score.astype(ml_dtypes.bfloat16) if contender == "gpumetrics" else y_score
    call = functools.partial(gm.roc_auc_score, sample_weight=weights if weighted else None)
    work = "ROC AUC of 10M bfloat16 scores" + " with weights" * weighted
    race(work, contender, lambda: call(y_true, y_score))
