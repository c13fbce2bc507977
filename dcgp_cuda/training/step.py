"""One training step. All that it reads or writes stays on the device, so it can be replayed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..modules import noise_from
from ..ops.update import Clock, ParameterGroup, ParameterState, updater
from ..options import resolved
from .batches import NOISE, Batches
from .settings import RunSettings

Preprocess = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # a raw batch, to the model's x, y


def _new_state(parameter: nn.Parameter, group: ParameterGroup) -> ParameterState:
    first = torch.zeros_like(parameter)
    if group.muon:
        return ParameterState(group, parameter, first, None, None)
    age = parameter.new_zeros((), dtype=torch.float32)
    return ParameterState(group, parameter, first, torch.zeros_like(parameter), age)


def _add_each(totals: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    for total, part in zip(totals, parts, strict=True):
        total.add_(part)


class Step:
    """A step up the ELBO. Call `prepare(k)` and then the step itself, for k = 0, 1, 2, …

    The batch and the noise of step k follow from the seed and k alone. So a checkpoint needs no
    random state, and a resumed run repeats an unbroken one.

    Args:
        model: A `DeepModel`, on the batches' device. Its parameters that require a gradient move.
        batches: The training data.
        settings: The run's, with nothing left open.
        preprocess: Standardises and augments a batch.
    """

    def __init__(
        self,
        model: Any,
        batches: Batches,
        settings: RunSettings,
        preprocess: Preprocess = lambda x, y: (x, y),
    ) -> None:
        self.model, self.batches, self.settings = model, batches, settings
        self.preprocess, self.group, self.device = preprocess, batches.group, batches.group.device
        self.add_all = _add_each
        self.generator = (  # a CUDA graph knows its device's own generator
            torch.cuda.default_generators[self.device.index]
            if self.device.type == "cuda"
            else torch.Generator()
        )
        self.count = torch.zeros(1, dtype=torch.long, device=self.device)
        self.elbo_sum = torch.zeros((), dtype=torch.float64, device=self.device)  # for each datum
        # The fraction of the run that is left at step k is left[0] + k * left[1].
        self.line = [1.0, 0.0]  # the same, on the host
        self.left = torch.tensor(self.line, dtype=torch.float64, device=self.device)

        self.states = {
            name: _new_state(model.get_parameter(name), group)
            for name, group in model.parameter_groups(settings.rates).items()
        }
        if not self.states:
            raise InputError("there is nothing to train: no parameter requires a gradient")
        self.parameters = [state.value for state in self.states.values()]
        self.update = updater(
            list(self.states.values()),
            Clock(self.count, self.left, self.elbo_sum),
            resolved(settings.learning_rate),
            model.max_grad_norm,
        )
        # The loss is minus the ELBO for each datum. These are its slopes in the two terms.
        self.kl_weight = resolved(settings.kl_weight) / len(batches.targets)
        self.slopes = [self.parameters[0].new_full((), slope) for slope in (-1, self.kl_weight)]
        self.kl_slope = self.kl_weight  # the second, on the host. It is lower during a warm-up.

    def optimiser_state(self) -> dict[str, Tensor]:
        """Give the live tensors that a checkpoint holds beside the model, by their names there."""
        tensors = {"count": self.count}
        for name, (_, _, first, second, age) in self.states.items():
            if second is None or age is None:
                tensors[f"muon.{name}"] = first
            else:
                moments = {"first": first, "second": second, "age": age}
                tensors |= {f"adam.{kind}.{name}": tensor for kind, tensor in moments.items()}
        return tensors

    def state(self) -> dict[str, Tensor]:
        """Give every live tensor that a step may change, the model's buffers included."""
        return self.model.state_dict() | self.optimiser_state() | {"elbo_sum": self.elbo_sum}

    def plan(self, step: int, fraction_left: float, fraction_per_step: float) -> None:
        """Say how much of the run is left before the given step, and how much a step takes."""
        self.line = [fraction_left + step * fraction_per_step, -fraction_per_step]
        self.left.copy_(torch.tensor(self.line, dtype=torch.float64))

    def prepare(self, step: int) -> None:
        """Load the given step's batch, seed its noise, and set its KL weight."""
        self.batches.load(step)
        self.generator.manual_seed(self.batches.seed_of(step, NOISE))
        weight = self.settings.kl_weight_at(1 - self.line[0] - step * self.line[1])
        if (slope := weight / len(self.batches.targets)) != self.kl_slope:
            self.kl_slope = slope
            self.slopes[1].fill_(slope)

    @contextmanager
    def context(self) -> Iterator[None]:
        """Within this, the model has the step's noise and precision."""
        with ExitStack() as stack:
            if self.device.type == "cpu":
                stack.enter_context(noise_from(self.generator))
            if self.settings.rounds:
                stack.enter_context(self.model.rounding())
            yield

    def _gradients(self, outputs: list[Tensor], slopes: list[Any], inputs: list[Tensor]) -> Any:
        """Each input's gradient, or None if it has no part in these outputs."""
        pairs = [
            (output, slope)
            for output, slope in zip(outputs, slopes, strict=True)
            if output.requires_grad and slope is not None
        ]
        if not pairs:
            return [None] * len(inputs)
        live, upstream = zip(*pairs, strict=True)
        return torch.autograd.grad(live, inputs, upstream, allow_unused=True)

    def elbo_and_gradients(self) -> tuple[Tensor, list[Tensor]]:
        """Estimate the ELBO for each datum from the loaded batch, and the gradients of minus that.

        Nearly every parameter is read twice: by its layer, and by the whiteners or the KL. Autograd
        would add each such pair of gradients by itself, which on a GPU makes a fifth of a step's
        launches. So the graph is cut at the whiteners, and all pairs are added at once.
        """
        with self.context():
            x, y = self.preprocess(self.batches.x, self.batches.y)
            whiteners, kl = self.model.whiteners(), self.model.kl()
            cut = [each.detach().requires_grad_(each.requires_grad) for each in whiteners]
            expected = self.model.expected_log_prob(x, y, resolved(self.settings.samples), cut)
        live = [i for i, whitener in enumerate(cut) if whitener.requires_grad]
        count, inputs = len(self.parameters), [*self.parameters, *(cut[i] for i in live)]
        by_data = self._gradients([expected], self.slopes[:1], inputs)
        by_prior = self._gradients(
            [kl, *(whiteners[i] for i in live)], [self.slopes[1], *by_data[count:]], self.parameters
        )
        gradients, totals, parts = [], [], []
        for parameter, of_data, of_prior in zip(self.parameters, by_data, by_prior, strict=False):
            if of_data is not None and of_prior is not None:
                totals.append(of_prior)
                parts.append(of_data)
            gradient = of_data if of_prior is None else of_prior
            gradients.append(torch.zeros_like(parameter) if gradient is None else gradient)
        if totals:
            self.add_all(totals, parts)
        return expected.detach().add(kl.detach(), alpha=-self.kl_weight), gradients

    def __call__(self) -> None:
        """Take the step. Each process has the whole KL, and they average, so it counts once."""
        elbo, gradients = self.elbo_and_gradients()
        *gradients, elbo = self.group.average([*gradients, elbo.to(gradients[0].dtype)])
        self.update(gradients, elbo)
