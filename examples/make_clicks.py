"""Write clicks.csv: generated clicks, and two models. The new one is better, except in Japan."""

from pathlib import Path

import numpy as np
from scipy.special import expit

rng = np.random.default_rng(0)
ROWS, USERS = 8000, 2000
user = np.sort(rng.integers(0, USERS, ROWS))
market = np.array(["US", "US", "DE", "BR", "JP"])[user % 5]
appeal = rng.normal(-1.5, 1, USERS)[user] + rng.normal(0, 1.5, ROWS)
click = rng.random(ROWS) < expit(appeal)
prod, new = (
    expit(-1.5 + (appeal + 1.5 + noise * rng.normal(size=ROWS)) * 3.25 / (3.25 + noise**2))
    for noise in (1.4, np.where(market == "JP", 2.6, 0.7))
)
rows = zip(user, market, click.astype(int), prod.round(4), new.round(4), strict=True)
lines = ["user,market,click,prod,new", *(",".join(map(str, row)) for row in rows)]
Path(__file__).with_name("clicks.csv").write_text("\n".join(lines) + "\n")
