"""What the scan over centroids is given at each step, in PyTorch's own ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.signatures import Kernels, StepWeights


def _windows(steps: Tensor) -> Tensor:
    """(sequences, K, J, 7)"""
    return F.pad(steps, (0, 0, 3, 3)).unfold(1, 7, 1)


class ComposedSteps(Kernels):
    def centroid_steps(self, steps: Tensor, A: Tensor, u: Tensor, weights: StepWeights) -> None:
        projected = u.float() @ weights.projection.float().T
        torch.sum(_windows(projected) * weights.taps, 3, out=steps).add_(weights.taps_bias)
        torch.exp(weights.log_rates.float(), out=A).neg_()

    def centroid_steps_backward(
        self,
        du: Tensor,
        grads: StepWeights,
        u: Tensor,
        weights: StepWeights,
        dsteps: Tensor,
        extra: Tensor,
    ) -> None:
        points, projection = u.float().flatten(0, 1), weights.projection.float()
        windows = _windows((points @ projection.T).view(dsteps.shape))
        grads.taps.copy_((windows * dsteps.unsqueeze(3)).sum((0, 1)))
        grads.taps_bias.copy_(dsteps.sum((0, 1)))
        dprojected = (_windows(dsteps) * weights.taps.flip(1)).sum(3).flatten(0, 1)
        grads.projection.copy_(dprojected.T @ points)
        torch.add(extra, (dprojected @ projection).view(extra.shape), out=du)
