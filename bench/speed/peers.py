"""Other libraries. Each needs a package that the project does not install."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import functional

from dcgp_cuda import ops

from . import operators, steps
from .cases import CLASSES, Suite, named
from .measure import Record, interleaved, race, require_agreement


def _keops_sums(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    """Σ_j w_j exp(−|a_i − b_j|² / 2) for rows a (N or 1, I, D) and b (N, J, D), as (N, I)."""
    from pykeops.torch import LazyTensor

    squared = LazyTensor(a.contiguous()[:, :, None]).sqdist(LazyTensor(b.contiguous()[:, None]))
    return ((-0.5 * squared).exp() * LazyTensor(w.view(1, 1, -1, 1))).sum(2)[..., 0]


def _keops_sum(x, z, w, lengthscale, variance, stride, padding) -> Tensor:
    patches = functional.unfold(x / lengthscale, z.shape[2:], stride=stride).mT
    return variance * _keops_sums(z.flatten(1)[None] / lengthscale, patches, w)


def _keops_diag(x, w, patch_size, lengthscale, variance, stride, padding) -> Tensor:
    patches = functional.unfold(x / lengthscale, patch_size, stride=stride).mT
    return variance * _keops_sums(patches, patches, w) @ w.flatten()


def keops(suite: Suite, device: torch.device) -> Iterator[Record]:
    """The two weighted sums (pip install pykeops)."""
    peer = SimpleNamespace(patch_rbf_sum=_keops_sum, patch_rbf_diag=_keops_diag)
    for case in suite.operators:
        for depth, problem in list(case.operators())[-3:-1]:
            inputs = problem.inputs(torch.float32, device)
            inputs["x"].requires_grad_(depth > 1)
            modules = {"fused": ops, "KeOps": peer}
            contenders = {
                key: operators.contender(problem, each, inputs)._replace(graphed=None)
                for key, each in modules.items()
            }
            yield {
                "name": f"{problem.operator}, {case.name} layer {depth}",
                "batch": problem.images[0],
                "results": race(contenders, device),
            }


def gpflow(suite: Suite, device: torch.device) -> Iterator[Record]:
    """A whole step of its `Convolutional` SVGP, in float64 as it comes (pip install gpflow)."""
    import gpflow
    import tensorflow as tf

    case = named("paper-mnist-1")
    ours = {
        bits: case.classifier().to(device, dtype)
        for bits, dtype in ((32, torch.float32), (64, torch.float64))
    }
    layer, data, size = ours[64].model.output, case.data(), case.settings.batch_size
    x = ours[64].standardise(torch.from_numpy(data.images[:size]).to(device))
    y = torch.from_numpy(data.labels[:size]).to(device)

    def array(tensor: Tensor) -> object:
        return tensor.detach().cpu().numpy()

    gpflow.config.set_default_jitter(1e-4 * float(layer.variance.detach()))
    base = gpflow.kernels.SquaredExponential(array(layer.variance), array(layer.lengthscale))
    model = gpflow.models.SVGP(
        gpflow.kernels.Convolutional(
            base, case.image[1:], layer.z.shape[2:], array(layer.raw_w.flatten())
        ),
        gpflow.likelihoods.MultiClass(CLASSES),
        gpflow.inducing_variables.InducingPatches(array(layer.z.flatten(1))),
        num_latent_gps=CLASSES,
        q_mu=array(layer.q_mu.T),
        q_sqrt=array(layer.q_sqrt),
        num_data=len(data),
    )
    batch = tf.constant(array(x.flatten(1))), tf.constant(array(y[:, None]))
    elbo = ours[64].model.elbo(x, y, len(data)).detach()
    require_agreement("GPflow", {"elbo": torch.tensor(float(model.elbo(batch)))}, {"elbo": elbo})
    adam = gpflow.keras.tf_keras.optimizers.Adam(1e-5)
    loss = model.training_loss_closure(batch, compile=False)
    step = tf.function(lambda: adam.minimize(loss, model.trainable_variables))
    step()
    for bits, classifier in ours.items():
        fused = steps.stepping(steps.our_step(case, classifier))
        fused.run()
        times = interleaved({"fused": fused.run, "GPflow": step}, device)
        yield case.record() | {"name": f"{case.name}, ours in float{bits}", "results": times}
