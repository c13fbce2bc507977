"""One training step. All that it reads or writes stays on the device, so a GPU can replay it."""

import re

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from .classifier import Classifier
from .data import Split
from .pixels import augment
from .settings import Settings

DECAY_SHARE = 0.8  # the learning rate falls linearly to zero over this last part of a run


class Step:
    """Call `prepare(k)` and then the step itself, for k = 0, 1, 2, …

    The batch and the draws of step k follow from the seed and k alone. So a checkpoint needs no
    random state, and a resumed run repeats an unbroken one.
    """

    def __init__(self, classifier: Classifier, data: Split, settings: Settings) -> None:
        self.classifier, self.settings = classifier, settings
        self.device = device = classifier.standardise.mean.device
        self.images = torch.from_numpy(data.images).to(device)
        self.labels = classifier.class_indices(data).to(device)
        self.batch_size = min(settings.batch_size, len(data))
        self.batches = torch.empty(
            len(data) // self.batch_size, self.batch_size, dtype=torch.long, device=device
        )
        self.epoch = -1  # the one that `batches` holds

        self.count = torch.zeros(1, dtype=torch.long, device=device)
        self.elbo_sum = torch.zeros((), dtype=torch.float64, device=device)  # for each image
        # The share of the run that is left at step k is left[0] + k * left[1].
        self.left = torch.tensor([1.0, 0.0], dtype=torch.float64, device=device)

        self.parameters = dict(classifier.named_parameters())
        self.first = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self.second = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self.ages = {name: torch.zeros((), device=device) for name in self.parameters}
        self.groups: dict[float, list[str]] = {}  # by learning rate
        for name in self.parameters:
            # Tempered, the hidden means are that much larger; see `initialise.from_data`.
            scale = settings.kl_weight**-0.5 if re.search(r"hidden.*q_mu", name) else 1.0
            self.groups.setdefault(settings.learning_rate * scale, []).append(name)

    def optimiser_state(self) -> dict[str, Tensor]:
        """What a checkpoint holds beside the model. These are the live tensors."""
        groups = {"first": self.first, "second": self.second, "age": self.ages}
        state = {
            f"adam.{kind}.{name}": t for kind, group in groups.items() for name, t in group.items()
        }
        return state | {"count": self.count}

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes."""
        values = {name: parameter.detach() for name, parameter in self.parameters.items()}
        return values | self.optimiser_state() | {"elbo_sum": self.elbo_sum}

    def plan(self, step: int, share_left: float, share_per_step: float) -> None:
        """Say how much of the run is left before the given step, and how much a step takes."""
        line = [share_left + step * share_per_step, -share_per_step]
        self.left.copy_(torch.tensor(line, dtype=torch.float64))

    def prepare(self, step: int) -> None:
        """Seed the device's generator, and shuffle at the start of an epoch."""
        on_gpu = self.device.type == "cuda"
        generator = (
            torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        )
        if (epoch := step // len(self.batches)) != self.epoch:
            self.epoch = epoch
            order = np.random.default_rng([self.settings.seed, 0, epoch]).permutation(
                len(self.images)
            )
            self.batches.copy_(
                torch.from_numpy(order[: self.batches.numel()]).view_as(self.batches)
            )
        generator.manual_seed(
            int(np.random.SeedSequence([self.settings.seed, 1, step]).generate_state(1)[0])
        )

    def __call__(self) -> None:
        settings, size = self.settings, len(self.images)
        rows = self.batches.index_select(0, self.count % len(self.batches))[0]
        images = augment(self.images.index_select(0, rows), settings.flip, settings.shift)
        x, y = self.classifier.standardise(images), self.labels.index_select(0, rows)
        loss = self.classifier.model.elbo(x, y, size, settings.samples, settings.kl_weight) / -size
        gradients = torch.autograd.grad(loss, list(self.parameters.values()))
        with torch.no_grad():
            self._update(dict(zip(self.parameters, gradients, strict=True)))
            self.elbo_sum -= loss
            self.count += 1

    def _update(self, gradients: dict[str, Tensor]) -> None:
        left = torch.addcmul(self.left[0], self.count[0], self.left[1])
        share = (left / DECAY_SHARE).clamp(0, 1).float()
        for rate, names in self.groups.items():
            adam(
                [self.parameters[name] for name in names],
                [gradients[name].contiguous() for name in names],
                [self.first[name] for name in names],
                [self.second[name] for name in names],
                [],
                [self.ages[name] for name in names],
                fused=True,
                capturable=self.device.type == "cuda",
                lr=share * rate,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
            )
