"""The last convolutional GP layer, which sums over an image's patches."""

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import linalg
from ..ops.arguments import Pair
from .layers import OFF_DIAGONAL_SCALE, PatchGP

OUTPUT_VARIANCE = 25.0  # at the start: wide enough for confident logits


class OutputLayer(PatchGP):
    """f_r(x) = Σ_p w_p g_r(patch p of x), for a `grid` of (Ho, Wo) patches.

    Given `locations`, the (M, 2) rows and columns of the inducing patches from −1 to 1, g also
    knows where a patch lies: its kernel is multiplied by an RBF kernel on positions (TICK).
    """

    pixels: Tensor
    spacing: Tensor

    def __init__(
        self,
        z: Tensor,
        outputs: int,
        grid: tuple[int, int],
        *,
        lengthscale: float,
        variance: float = OUTPUT_VARIANCE,
        q_std: float = 0.1,
        stride: Pair = 1,
        padding: Pair = 0,
        jitter: float | None = None,
        locations: Tensor | None = None,
    ) -> None:
        super().__init__(
            z,
            outputs,
            lengthscale=lengthscale,
            variance=variance,
            q_std=q_std,
            full=True,
            stride=stride,
            padding=padding,
            jitter=jitter,
        )
        self.raw_w = nn.Parameter(z.new_ones(grid))
        self.locations = None if locations is None else nn.Parameter(locations.detach().clone())
        self.log_reach = None if locations is None else nn.Parameter(z.new_zeros(()))
        # Each pixel's row and column, and what a pixel is worth on the scale of `locations`.
        axes = list(zip(grid, self.stride, z.shape[2:], strict=True))
        counts = [torch.arange(n * step + size).to(z) for n, step, size in axes]
        spacing = z.new_tensor([2 / (max(n - 1, 1) * step) for n, step, _ in axes])
        self.register_buffer("pixels", torch.stack(torch.meshgrid(*counts, indexing="ij")), False)
        self.register_buffer("spacing", spacing[:, None, None], persistent=False)

    @property
    def w(self) -> Tensor:
        return self.raw_w / self.raw_w.numel()

    def _with_positions(self) -> tuple[Tensor, Tensor | None]:
        """Z with two more channels that hold each pixel's row and column, and those of an image.

        A product of RBF kernels is one RBF kernel on the joined inputs. So with these channels,
        scaled to add |Δposition|² / reach² to the exponent, the fused operators compute TICK.
        """
        if self.locations is None or self.log_reach is None:
            return self.z, None
        height, width = self.z.shape[2:]
        scale = (self.log_lengthscale - self.log_reach).exp() / (height * width) ** 0.5
        offsets = self.pixels * self.spacing
        planes = self.locations[:, :, None, None] + offsets[:, :height, :width]
        return torch.cat([self.z, planes * scale], 1), (offsets - 1) * scale

    def inducing_patches(self) -> Tensor:
        return self._with_positions()[0]

    def _patch_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, (z, planes) = super()._patch_input(x)[0], self._with_positions()
        if planes is not None:
            planes = planes[:, : x.shape[2], : x.shape[3]]
            x = torch.cat([x, planes.expand(x.shape[0], -1, -1, -1)], 1)
        return x, z

    def forward(self, x: Tensor, whitener: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The marginal mean and variance of each output, both (N, R) in float64."""
        (x, z), w = self._patch_input(self._input(x)), self.w
        kernel = self.lengthscale, self.variance
        k = ops.patch_rbf_sum(x, z, w, *kernel, stride=self.stride)
        prior = ops.patch_rbf_diag(x, w, (z.shape[2], z.shape[3]), *kernel, stride=self.stride)

        if whitener is None:
            whitener = ops.whitener(z, *kernel, self.jitter)
        a = k.double() @ whitener.T
        assert self.raw_q_lower is not None
        diagonal = self.log_q_diag.exp() / OFF_DIAGONAL_SCALE  # cheaper than scaling the rest of S
        spread = OFF_DIAGONAL_SCALE**2 * linalg.spread(a, diagonal, self.raw_q_lower)
        return a @ self.q_mu.double().T, (prior - a.square().sum(1)).clamp_min(0)[:, None] + spread
