"""Which steps in mixed precision may race: those that learn as well as float32.

One step cannot show that, as rounding errors may average out or add up. So each trains on the
digits from the same start, on the same batches, and is then scored in float32.
"""

import copy
import functools
from collections.abc import Sequence

import torch

from dcgp_cuda import Classifier

from .baseline_step import BaselineStep
from .baselines import Form
from .cases import Case, digits
from .measure import OURS

OURS_ROUNDED = f"{OURS} in bfloat16"
MIN_GAIN = 0.95  # of what float32 gains in the expected log likelihood of a digit
_BFLOAT16 = "bfloat16", "bfloat16 distances", "bfloat16 moments"
# Of each sequence, the first precision that learns as well is timed. The later ones round less.
CANDIDATES = {
    "cpu": [_BFLOAT16],
    "cuda": [("TF32", "TF32 convolutions"), ("bfloat16 and TF32", *_BFLOAT16)],
}
_MAX_BATCH, _BATCHES, _SCORED_BATCHES = 64, 16, 8


class Trial:
    """Short training runs of one case, which differ only in their contender."""

    def __init__(self, case: Case, steps: int, device: torch.device) -> None:
        batch = min(case.settings.batch_size, _MAX_BATCH)
        self.settings, self.device = case.settings.updated(batch_size=batch, steps=steps), device
        self.data = digits(case.image, _BATCHES * batch)
        self.start = Classifier.from_data(self.data, self.settings)
        self.untrained = self._score(self._baseline("conv2d"))

    def _classifier(self) -> Classifier:
        return copy.deepcopy(self.start).to(self.device)

    def _baseline(self, name: str, classifier: Classifier | None = None) -> BaselineStep:
        return BaselineStep(classifier or self._classifier(), self.data, self.settings, name, False)

    @torch.no_grad()
    def _score(self, step: BaselineStep) -> float:
        """Estimate the expected log likelihood of a training image, in float32."""
        step.model.form, total = Form("conv2d"), 0.0
        torch.manual_seed(1)
        for rows in step.order[:_SCORED_BATCHES]:
            x = step.model.standardised(step.images[rows])
            total += float(step.model.elbo(x, step.labels[rows], step.draw().noises, kl_weight=0))
        return total / _SCORED_BATCHES

    def gain(self, name: str) -> float:
        """Train the named contender, and give how much its score has risen."""
        classifier = self._classifier()
        if name.startswith(OURS):
            precision = "bfloat16" if name == OURS_ROUNDED else "float32"
            step = classifier.training_step(self.data, self.settings.updated(precision=precision))
            step.plan(0, 1, 1 / self.settings.steps)
        else:
            step = self._baseline(name)
        torch.manual_seed(0)
        for number in range(self.settings.steps):
            step.prepare(number)
            step()
        trained = self._baseline("conv2d", classifier) if name.startswith(OURS) else step
        return self._score(trained) - self.untrained


def that_learn(case: Case, forms: Sequence[str], steps: int, device: torch.device) -> list[str]:
    """Name the contenders in mixed precision that learn as well as their side does in float32."""
    trial = Trial(case, steps, device)
    gain = functools.cache(trial.gain)

    def learns(name: str) -> bool:
        of_float32 = gain(OURS if name.startswith(OURS) else "conv2d")
        if of_float32 > 0 and gain(name) >= MIN_GAIN * of_float32:
            return True
        gains = f"{gain(name):.3g} nats, and float32 gains {of_float32:.3g}"
        print(f"Skipped {name} for {case.name}: it gains {gains}", flush=True)
        return False

    ours = [[OURS_ROUNDED]] * case.settings.normalise  # only normalised inputs are rounded
    baselines = [
        [f"{form} in {precision}" for precision in precisions]
        for form in forms
        for precisions in CANDIDATES[device.type]
    ]
    return [name for names in ours + baselines if (name := next(filter(learns, names), None))]
