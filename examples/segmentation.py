"""Mean IoU of a segmentation model, from its logits. The label 255 marks pixels to leave out."""

import torch

from gpumetrics.pytorch import Metrics

torch.manual_seed(0)
masks = torch.randint(20, (6, 64, 48))
logits = torch.randn(6, 19, 64, 48) + 3 * (masks[:, None] == torch.arange(19)[:, None, None])
masks[masks == 19] = 255

metrics = Metrics("iou", from_logits=True, ignore_index=255)
for batch in zip(logits.split(2), masks.split(2), strict=True):
    metrics.update(*batch)
print(metrics.compute())
