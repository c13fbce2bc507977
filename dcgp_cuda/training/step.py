"""One training step. All that it reads or writes stays on the device, so a GPU can replay it."""

import functools

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..ops.shared import value_and_gradients
from ..ops.update import Clock, updater
from .batches import Batches, Data
from .distributed import Team
from .optimiser import Optimiser
from .settings import RunSettings
from .trainable import Learner


class _Objective(nn.Module):
    """The ELBO for each datum. Every process has the whole KL in it, and their gradients are
    averaged, so it counts once."""

    def __init__(self, learner: Learner, num_data: int, settings: RunSettings) -> None:
        super().__init__()
        self.learner, self.num_data, self.settings = learner, num_data, settings

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.learner.objective(x, y, self.num_data, self.settings)


class Step:
    """Call `prepare(k)` and then the step itself, for k = 0, 1, 2, …

    The batch and the draws of step k follow from the seed and k alone. So a checkpoint needs no
    random state, and a resumed run repeats an unbroken one.
    """

    def __init__(
        self, learner: Learner, data: Data, settings: RunSettings, team: Team | None = None
    ) -> None:
        self.learner, self.settings = learner, settings
        self.parameters = list(learner.parameters())
        self.team = team = team or Team(next(learner.parameters()).device)
        self.device = device = team.device
        self.batches = Batches(learner, data, settings, team)
        self.objective: nn.Module = _Objective(learner, len(data), settings)
        if team.size > 1:
            self.objective = DistributedDataParallel(self.objective)

        self.count = torch.zeros(1, dtype=torch.long, device=device)
        self.elbo_sum = torch.zeros((), dtype=torch.float64, device=device)  # for each datum
        # The share of the run that is left at step k is left[0] + k * left[1].
        self.left = torch.tensor([1.0, 0.0], dtype=torch.float64, device=device)

        pace = functools.partial(learner.pace, settings=settings)
        self.optimiser = Optimiser(dict(learner.named_parameters()), pace)
        clock, longest = Clock(self.count, self.left, self.elbo_sum), learner.longest_gradient or 0
        self.update = updater(self.optimiser.moved, clock, settings.learning_rate, longest)
        self.minus_one = self.parameters[0].new_full((), -1)  # the loss is minus the ELBO

    def optimiser_state(self) -> dict[str, Tensor]:
        """What a checkpoint holds beside the model. These are the live tensors."""
        return self.optimiser.state() | {"count": self.count}

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step may change, the model's buffers included."""
        return self.learner.state_dict() | self.optimiser_state() | {"elbo_sum": self.elbo_sum}

    def plan(self, step: int, share_left: float, share_per_step: float) -> None:
        """Say how much of the run is left before the given step, and how much a step takes."""
        line = [share_left + step * share_per_step, -share_per_step]
        self.left.copy_(torch.tensor(line, dtype=torch.float64))

    def prepare(self, step: int) -> None:
        """Load the batch, and seed the device's generator."""
        self.batches.load(step)
        on_gpu = self.device.type == "cuda"
        generator = (
            torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        )
        generator.manual_seed(self.batches.seed_of(step, purpose=1))

    def __call__(self) -> None:
        objective = functools.partial(self.objective, self.batches.x, self.batches.y)
        if self.team.size == 1:
            elbo, gradients = value_and_gradients(objective, self.parameters, self.minus_one)
        else:  # DistributedDataParallel sees only `backward`
            self.learner.zero_grad()
            (elbo := objective()).backward(self.minus_one)
            gradients = [p.grad for p in self.parameters if p.grad is not None]
        self.update(gradients, elbo)
