"""A classifier in plain PyTorch, with every feature of ours and none of its code."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dcgp_cuda import Classifier

from .baselines import Form, correlation, patches, whitener

OFF_DIAGONAL_SCALE, FLOOR = 0.1, 1e-10
Layer = SimpleNamespace  # its tensors, under our names, and its `plan`
Fixed = tuple[Tensor, Tensor]  # what no image changes: σ² L⁻¹, and S


def below_diagonal(like: Tensor, m: int) -> Tensor:
    """Where the entries of a packed `raw_q_lower` lie in a flattened M×M matrix."""
    rows, columns = torch.tril_indices(m, m, -1, device=like.device)
    return rows * m + columns


def _copied(name: str, tensor: Tensor, m: int) -> Tensor:
    """A copy. S is kept dense, which saves a scatter and a gather in each step."""
    if not name.endswith("raw_q_lower"):
        return tensor.detach().clone()
    dense = tensor.new_zeros(len(tensor), m * m)
    return dense.index_copy(1, below_diagonal(tensor, m), tensor.detach()).view(-1, m, m).clone()


def fixed_of(layer: Layer) -> Fixed:
    """Compute the parts of a layer that no image changes."""
    rows = layer.z.flatten(1).double() / layer.log_lengthscale.exp()
    if hasattr(layer, "locations"):
        rows = torch.cat([rows, layer.locations.double() / layer.log_position_lengthscale.exp()], 1)
    q_sqrt = layer.log_q_diag.exp()
    if hasattr(layer, "raw_q_lower"):
        q_sqrt = q_sqrt.diag_embed().add(layer.raw_q_lower.tril(-1), alpha=OFF_DIAGONAL_SCALE)
    return whitener(rows, layer.log_variance.exp()), q_sqrt


class BaselineModel:
    """It copies the classifier's tensors into `tensors`, and has its `parameters` among them."""

    def __init__(self, classifier: Classifier, form: Form) -> None:
        self.form, self.architecture = form, classifier.architecture
        self.last_form = Form(form.name)  # without bfloat16, as its L⁻¹ is the worst conditioned
        if self.architecture.kernel != "rbf" or self.architecture.ard:
            raise ValueError(
                "the baselines have only the RBF kernel with one lengthscale; found "
                f"kernel={self.architecture.kernel!r} and ard={self.architecture.ard}"
            )
        if self.architecture.symmetric:
            raise ValueError("the baselines have no symmetric model")
        stored = classifier.model.state_dict()
        plans = self.architecture.plan(classifier.image_shape, len(classifier.classes))
        self.tensors = {name: t.clone() for name, t in classifier.standardise.state_dict().items()}
        self.layers = [Layer(plan=plan) for plan in plans]
        for depth, layer in enumerate(self.layers):
            prefix = "output." if depth == len(plans) - 1 else f"hidden.{depth}."
            for name in (name for name in stored if name.startswith(prefix)):
                self.tensors[name] = _copied(name, stored[name], layer.plan.inducing)
                setattr(layer, name.rpartition(".")[2], self.tensors[name])
        self.parameters = {
            name: self.tensors[name].requires_grad_()
            for name, _ in classifier.model.named_parameters()
        }
        like = self.layers[0].z
        axes = [torch.linspace(-1, 1, n, dtype=torch.float64) for n in plans[-1].grid]
        self.positions = torch.cartesian_prod(*axes).to(like)
        self.quadrature = torch.tensor(np.stack(np.polynomial.hermite.hermgauss(20))).to(like)

    def cells(self) -> list[tuple[int, int, int]]:
        """The (H, W, R) of each hidden layer's noise."""
        plans = [layer.plan for layer in self.layers[:-1]]
        return [(*(-(-p.grid[i] // p.pool[i]) for i in (0, 1)), p.outputs) for p in plans]

    def standardised(self, images: Tensor) -> Tensor:
        mean, std, zca = (self.tensors.get(k) for k in ("mean", "std", "zca"))
        x = (images - mean) / std
        if zca is None:
            return x
        return functional.conv2d(functional.pad(x, (zca.shape[-1] // 2,) * 4, "replicate"), zca)

    def _correlations(self, layer: Layer, x: Tensor) -> Tensor:
        lengthscale, plan = layer.log_lengthscale.exp(), layer.plan
        form = self.last_form if layer is self.layers[-1] else self.form
        return form.correlations(x, layer.z, lengthscale, plan.stride, plan.padding)

    def _hidden(self, layer: Layer, fixed: Fixed, x: Tensor, noise: Tensor) -> Tensor:
        """`noise` is (draws, N, H, W, R). Images are channels-last in memory throughout."""
        plan, a = layer.plan, self.form.linear(self._correlations(layer, x), fixed[0].to(x.dtype))
        moments = self.form.moments(a, layer.q_mu, fixed[1], layer.log_variance.exp())
        mean, var = (moment.permute(0, 3, 1, 2) for moment in moments)
        if hasattr(layer, "mean_filter"):
            mean = mean + functional.conv2d(x, layer.mean_filter, None, plan.stride, plan.padding)
        if plan.pool != (1, 1):
            mean, var, count = (
                functional.avg_pool2d(each, plan.pool, ceil_mode=True, divisor_override=1)
                for each in (mean, var, torch.ones_like(mean[:1, :1]))
            )
            mean, var = mean / count, var / count.square()
        copies = 1 if layer is self.layers[0] else len(noise)
        mean, var = (each.permute(0, 2, 3, 1).unflatten(0, (copies, -1)) for each in (mean, var))
        x = torch.addcmul(mean, var.clamp_min(FLOOR).sqrt(), noise).flatten(0, 1)
        x = x.permute(0, 3, 1, 2)
        if plan.max_pool != (1, 1):
            x = functional.max_pool2d(x, plan.max_pool, ceil_mode=True)
        if hasattr(layer, "running_statistics"):
            x = functional.batch_norm(x, *layer.running_statistics, None, None, True, 0.1, 1e-8)
        return x

    def output(self, fixed: Fixed, x: Tensor) -> tuple[Tensor, Tensor]:
        """The last layer's mean and variance, both (N, R)."""
        layer, plan = self.layers[-1], self.layers[-1].plan
        w, k = layer.raw_w.flatten() / layer.raw_w.numel(), self._correlations(layer, x)
        rows = patches(x / layer.log_lengthscale.exp(), plan.size, plan.stride, plan.padding)
        pairs = w[:, None] * w
        if hasattr(layer, "locations"):
            lengthscale = layer.log_position_lengthscale.exp()
            here, there = self.positions / lengthscale, layer.locations / lengthscale
            k = (k.flatten(1, 2) * (w[:, None] * correlation(here, there))).sum(1)
            pairs = pairs * correlation(here, here)
        else:
            k = w @ k.flatten(1, 2)
        prior = correlation(rows, rows).flatten(1) @ (layer.log_variance.exp() * pairs.flatten())
        a = (k.double() @ fixed[0].T).to(x.dtype)
        return self.last_form.moments(a, layer.q_mu, fixed[1], prior[:, None])

    def _f(self, x: Tensor, fixed: list[Fixed], noises: list[Tensor]) -> list[Tensor]:
        """The last layer's mean and standard deviation, as (draws, N, R)."""
        n = len(x)
        for layer, its_fixed, noise in zip(self.layers[:-1], fixed, noises, strict=False):
            x = self._hidden(layer, its_fixed, x, noise)
        mean, var = (each.unflatten(0, (-1, n)) for each in self.output(fixed[-1], x))
        return [mean, var.clamp_min(FLOOR).sqrt()]

    def _softmax(self, mean: Tensor, sd: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        f = torch.addcmul(mean, sd, torch.cat([noise, -noise]))
        labels, smoothing = y.expand(f.shape[:-1]).flatten(), self.architecture.smoothing or 0.0
        return -functional.cross_entropy(f.flatten(0, -2), labels, label_smoothing=smoothing)

    def _robust_max(self, mean: Tensor, sd: Tensor, y: Tensor) -> Tensor:
        (nodes, weights), classes = self.quadrature, mean.shape[-1]
        own = (y[:, None] == torch.arange(classes, device=y.device))[..., None]
        f = ((mean[..., None] + sd[..., None] * (2**0.5 * nodes)) * own).sum(-2, keepdim=True)
        below = torch.special.ndtr((f - mean[..., None]) / sd[..., None]) * (1 - 2e-6) + 1e-6
        chance = ((below.log() * ~own).sum(-2).exp() @ weights).mean() / math.pi**0.5
        return chance * math.log(1 - 1e-3) + (1 - chance) * math.log(1e-3 / (classes - 1))

    def elbo(self, x: Tensor, y: Tensor, noises: list[Tensor], kl_weight: Tensor | float) -> Tensor:
        """For each datum. `noises` has each hidden layer's, and then the softmax's."""
        fixed = [fixed_of(layer) for layer in self.layers]
        mean, sd = self._f(x, fixed, noises)
        twice_kl = sum(
            (layer.q_mu.square() - 1 - 2 * layer.log_q_diag).sum() + q_sqrt.square().sum()
            for layer, (_, q_sqrt) in zip(self.layers, fixed, strict=True)
        )
        if self.architecture.likelihood == "softmax":
            return self._softmax(mean, sd, y, noises[-1]) - 0.5 * kl_weight * twice_kl
        return self._robust_max(mean, sd, y) - 0.5 * kl_weight * twice_kl
