"""The last convolutional GP layer, which sums over an image's patches."""

from torch import Tensor, nn

from .. import ops, reference
from ..ops.arguments import Pair, Prior
from .layers import PatchGP

OUTPUT_VARIANCE = 25.0  # at the start: wide enough for confident logits


class OutputLayer(PatchGP):
    """f_r(x) = Σ_p w_p g_r(patch p of x), for a `grid` of (Ho, Wo) patches.

    Given `locations`, the (M, 2) rows and columns of the inducing patches from −1 to 1, g also
    knows where a patch lies: its kernel is multiplied by an RBF kernel on positions (TICK).
    """

    raw_q_lower: nn.Parameter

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

    @property
    def w(self) -> Tensor:
        return self.raw_w / self.raw_w.numel()

    def prior(self) -> Prior:
        return super().prior()._replace(locations=self.locations, log_reach=self.log_reach)

    def _patch_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, z = super()._patch_input(x)
        if self.locations is None or self.log_reach is None:
            return x, z
        ratio = (self.log_lengthscale - self.log_reach).exp()
        return reference.with_positions(x, z, self.locations, ratio, self.stride)

    def forward(self, x: Tensor, whitener: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The marginal mean and variance of each output, both (N, R).

        With a = L⁻¹ Σ_p w_p k(Z, patch p), they are aᵀ q_mu_r and wᵀKw − |a|² + |S_rᵀ a|².
        """
        operands = self._input(x), self.z, self._factor(whitener), self.q_mu, self.log_q_diag
        return ops.output_layer(
            *operands,
            self.raw_q_lower,
            self.log_lengthscale,
            self.log_variance,
            self.raw_w,
            self.locations,
            self.log_reach,
            stride=self.stride,
            padding=self.padding,
        )
