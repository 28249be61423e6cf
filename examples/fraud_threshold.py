"""Choose a fraud model, and then its threshold, on generated card payments."""

import numpy as np
from scipy.special import expit

import gpumetrics as gm

rng = np.random.default_rng(0)
ROWS, REVIEW_COST = 400_000, 8.0
card = rng.integers(0, 60_000, ROWS)
amount = rng.lognormal(4, 1, ROWS)
is_fraud = rng.random(ROWS) < 0.002 * rng.lognormal(0, 0.8, 60_000)[card]
suspicion = rng.normal(size=ROWS)
models = {
    name: expit(
        skill * (skill * (is_fraud - 0.5) + 0.8 * suspicion + 0.6 * rng.normal(size=ROWS)) - 6
    )
    for name, skill in {"rules": 2.2, "boosting": 3.0, "network": 2.95}.items()
}

# The threshold is chosen on some cards, and judged on the others.
is_tuning = card % 2 == 0
tuning = {name: scores[is_tuning] for name, scores in models.items()}
metrics = ["recall@fpr=0.001", "precision@500", "roc_auc@fpr=0.01"]
comparison = gm.compare(is_fraud[is_tuning], tuning, metrics, clusters=card[is_tuning])
print(comparison, end="\n\n")

# A false alarm costs a review, and a missed fraud costs its amount.
best = comparison.metrics["model"][0]
point = gm.best_threshold(
    is_fraud[is_tuning], tuning[best], cost_fp=REVIEW_COST, cost_fn=amount[is_tuning]
)
print(f"{best} is cheapest at a threshold of {point.threshold:.4f}. On the other cards:\n")
held_out = {best: models[best][~is_tuning]}
print(
    gm.compare(
        is_fraud[~is_tuning],
        held_out,
        ["recall", "precision", "fpr"],
        threshold=point.threshold,
        clusters=card[~is_tuning],
    )
)
