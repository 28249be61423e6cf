"""Two models of two classes, to be saved in many ways."""

from pathlib import Path

import numpy as np
import pandas as pd

import gpumetrics as gm
from tests.samples import softmax

_rng = np.random.default_rng(0)
ROWS = 60
Y = _rng.permutation(ROWS) % 2
A, B = (softmax(_rng.normal(np.eye(2)[Y] * skill)) for skill in (2, 1))
IDS = np.array([f"r{number}" for number in range(ROWS)])
AGE = _rng.integers(20, 40, ROWS)


def compute_auc(scores):
    return gm.roc_auc_score(Y, scores)


AREAS = [compute_auc(model[:, 1]) for model in (A, B)]


def save_table(name, columns):
    frame = pd.DataFrame(columns)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        frame.to_parquet(name, index=False)
    elif name.endswith(".jsonl"):
        frame.to_json(name, orient="records", lines=True, double_precision=15)
    else:
        frame.to_csv(name, index=False)
    return name
