"""Metrics for a PyTorch loop, for Lightning and for Hugging Face's `Trainer`."""

try:
    from gpumetrics.pytorch.metrics import Metrics
except ModuleNotFoundError as error:
    raise ImportError(f"{error}. Run: pip install 'gpumetrics[torch]'") from None
from gpumetrics.pytorch.sampler import ExactSampler
from gpumetrics.pytorch.trainer import compute_metrics

__all__ = ["ExactSampler", "Metrics", "compute_metrics"]
