"""Writes breast_cancer.csv: out-of-fold probabilities of malignancy from six models.

The data is the Wisconsin Diagnostic Breast Cancer set (Wolberg, Street and Mangasarian, 1995;
CC BY 4.0), which ships with scikit-learn.
"""

import csv
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

MODELS = {
    "logistic": make_pipeline(StandardScaler(), LogisticRegression()),
    "boosting": HistGradientBoostingClassifier(random_state=0),
    "forest": RandomForestClassifier(random_state=0),
    "neighbors": make_pipeline(StandardScaler(), KNeighborsClassifier(15)),
    "naive_bayes": GaussianNB(),
    "tree": DecisionTreeClassifier(max_depth=3, random_state=0),
}


def main() -> None:
    features, benign = load_breast_cancer(return_X_y=True)
    malignant = 1 - benign
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    columns = [
        cross_val_predict(model, features, malignant, cv=folds, method="predict_proba")[:, 1]
        for model in MODELS.values()
    ]
    with Path(__file__).with_name("breast_cancer.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["malignant", *MODELS])
        writer.writerows(zip(malignant, *columns, strict=True))


if __name__ == "__main__":
    main()
