"""`Metrics` in a one-process NCCL group, which rejects any tensor on the CPU."""

import pytest

import gpumetrics as gm
from tests.device import needs_gpu

METRICS = ["accuracy", "f1", "roc_auc", "log_loss"]
pytestmark = [needs_gpu, pytest.mark.filterwarnings("default", "error:::gpumetrics")]


@pytest.fixture(scope="module")
def torch():
    """PyTorch, with NCCL as the only backend of the default process group."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchmetrics")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        yield torch
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("is_input_on_gpu", [False, True])
@pytest.mark.parametrize("is_metric_on_gpu", [False, True])
def test_compute_succeeds_wherever_metric_and_input_are(torch, is_metric_on_gpu, is_input_on_gpu):
    from gpumetrics.pytorch import Metrics

    # With several GPUs, this is not the current device.
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    current_device = torch.cuda.current_device()
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 4, generator=generator)
    labels = torch.randint(4, (200,), generator=generator)
    expected = gm.evaluate(labels.numpy(), logits.numpy(), METRICS, from_logits=True, backend="cpu")

    metrics = Metrics(METRICS, from_logits=True).to(device if is_metric_on_gpu else "cpu")
    if is_input_on_gpu:
        logits, labels = logits.to(device), labels.to(device)
    metrics.update(logits[:150], labels[:150])
    metrics(logits[150:], labels[150:])

    values = {name: value.item() for name, value in metrics.compute().items()}
    assert values == pytest.approx(dict(expected), abs=1e-5)
    assert metrics.compute_evaluation().rows == 200
    assert torch.cuda.current_device() == current_device
