"""Gate a new ads model against the one in production, by market, on generated clicks."""

import numpy as np
from scipy.special import expit

import gpumetrics as gm

rng = np.random.default_rng(0)
REQUESTS, ADS = 60_000, 5
request = np.arange(REQUESTS).repeat(ADS)
user = rng.integers(0, 15_000, REQUESTS)[request]
market = np.array(["US", "US", "US", "DE", "BR", "JP"])[user % 6]
appeal = rng.normal(-3, 1.2, len(request))
click = rng.random(len(request)) < expit(appeal)


def simulate_model(noise):
    """It sees each ad's appeal through noise, and shrinks that estimate as it should."""
    trust = 1.2**2 / (1.2**2 + noise**2)
    seen = appeal + noise * rng.normal(size=len(request))
    return expit(-3 + trust * (seen + 3) + 0.6 * (1 - trust))


# The candidate is better everywhere but in Japan.
models = {
    "production": simulate_model(1.0),
    "candidate": simulate_model(np.where(market == "JP", 1.6, 0.7)),
}
result = gm.compare(
    click,
    models,
    ["normalized_entropy", "ndcg@3", "calibration_ratio"],
    by={"market": market},
    baseline="production",
    clusters=user,
    queries=request,
)
print(result, end="\n\n")

decision = result.check_release(margin={"normalized_entropy": 0.002, "calibration_ratio": 0.02})
print(f"Status: {decision.status}")
regressions = decision.regressions
for metric, group in zip(regressions["metric"], regressions["group"], strict=True):
    print(f"Regression: {metric} in {group or 'all rows'}")
