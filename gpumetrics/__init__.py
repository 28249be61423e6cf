"""Exact, fast classifier evaluation on CUDA and NumPy."""

from gpumetrics.api.compare import compare
from gpumetrics.api.comparison import Comparison, ReleaseDecision
from gpumetrics.api.evaluate import evaluate
from gpumetrics.api.evaluator import Evaluator
from gpumetrics.api.results import Evaluation
from gpumetrics.backends.dispatch import BackendInfo, backend_info, use_backend
from gpumetrics.exceptions import (
    BackendUnavailableError,
    DeviceMemoryError,
    InputError,
    UndefinedMetricWarning,
)
from gpumetrics.functional.accuracy import (
    accuracy_score,
    balanced_accuracy_score,
    hamming_loss,
    top_k_accuracy_score,
    zero_one_loss,
)
from gpumetrics.functional.classification_report import classification_report
from gpumetrics.functional.confusion_matrix import (
    class_likelihood_ratios,
    cohen_kappa_score,
    confusion_matrix,
    matthews_corrcoef,
    multilabel_confusion_matrix,
)
from gpumetrics.functional.curves import auc, det_curve, precision_recall_curve, roc_curve
from gpumetrics.functional.label_ranking import (
    coverage_error,
    dcg_score,
    label_ranking_average_precision_score,
    label_ranking_loss,
    ndcg_score,
)
from gpumetrics.functional.precision_recall import (
    f1_score,
    fbeta_score,
    jaccard_score,
    precision_recall_fscore_support,
    precision_score,
    recall_score,
    specificity_score,
)
from gpumetrics.functional.probability_losses import (
    brier_score_loss,
    calibration_error,
    d2_brier_score,
    d2_log_loss_score,
    log_loss,
)
from gpumetrics.functional.ranking_scores import (
    average_precision_score,
    break_even_point,
    ks_statistic,
)
from gpumetrics.functional.roc_auc import grouped_roc_auc_score, roc_auc_score
from gpumetrics.functional.score_losses import hinge_loss, mean_squared_error
from gpumetrics.functional.thresholds import (
    OperatingPoint,
    best_threshold,
    confusion_matrix_at_thresholds,
    gains_table,
    metric_at_thresholds,
    metrics_at_thresholds,
)
from gpumetrics.inputs.models import Runs
from gpumetrics.metrics.custom import Metric
from gpumetrics.version import VERSION

__version__ = VERSION

__all__ = [
    "BackendInfo",
    "BackendUnavailableError",
    "Comparison",
    "DeviceMemoryError",
    "Evaluation",
    "Evaluator",
    "InputError",
    "Metric",
    "OperatingPoint",
    "ReleaseDecision",
    "Runs",
    "UndefinedMetricWarning",
    "accuracy_score",
    "auc",
    "average_precision_score",
    "backend_info",
    "balanced_accuracy_score",
    "best_threshold",
    "break_even_point",
    "brier_score_loss",
    "calibration_error",
    "class_likelihood_ratios",
    "classification_report",
    "cohen_kappa_score",
    "compare",
    "confusion_matrix",
    "confusion_matrix_at_thresholds",
    "coverage_error",
    "d2_brier_score",
    "d2_log_loss_score",
    "dcg_score",
    "det_curve",
    "evaluate",
    "f1_score",
    "fbeta_score",
    "gains_table",
    "grouped_roc_auc_score",
    "hamming_loss",
    "hinge_loss",
    "jaccard_score",
    "ks_statistic",
    "label_ranking_average_precision_score",
    "label_ranking_loss",
    "log_loss",
    "matthews_corrcoef",
    "mean_squared_error",
    "metric_at_thresholds",
    "metrics_at_thresholds",
    "multilabel_confusion_matrix",
    "ndcg_score",
    "precision_recall_curve",
    "precision_recall_fscore_support",
    "precision_score",
    "recall_score",
    "roc_auc_score",
    "roc_curve",
    "specificity_score",
    "top_k_accuracy_score",
    "use_backend",
    "zero_one_loss",
]
