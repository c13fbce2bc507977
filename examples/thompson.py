"""Searches the digits for the one with the best score, by Thompson sampling and at random.

The score stands for a costly measurement: here, how much a digit differs from its mirror image.
Each round samples five functions from the posterior, and measures each one's favourite digit.

python examples/thompson.py
"""

import torch

from dcgp_cuda import Architecture, Likelihood, Settings, data, fit, initialise

ROUNDS, ASKED, SEEDS = 8, 5, 5
NOISE = 0.1  # the variance that the model allows a measurement


class Gaussian(Likelihood):
    def expected_log_prob(self, mean, var, y):
        return -((y - mean[..., 0]).square() + var[..., 0]) / (2 * NOISE)


def standardised(values: torch.Tensor) -> torch.Tensor:
    return (values - values.mean()) / values.std()


x = standardised(torch.from_numpy(data.training_part("digits").images).float())
scores = standardised((x - x.flip(3)).square().mean((1, 2, 3)))


def rank_of_best(by_thompson: bool, seed: int) -> int:
    model = initialise.from_data(x, 1, Architecture("6:2", 64), seed, likelihood=Gaussian())
    for name, parameter in model.named_parameters():  # a few scores cannot teach it the kernel
        parameter.requires_grad_("q_" in name)
    torch.manual_seed(seed)
    left, asked = list(range(len(x))), []
    for turn in range(ROUNDS):
        functions = torch.rand(ASKED, len(x))
        if by_thompson and asked:
            fit(model, x[asked], scores[asked], Settings(steps=100, seed=seed))
            functions = model.sample_f(x, ASKED, seed=ROUNDS * seed + turn)[..., 0]
        for values in functions:
            asked.append(left.pop(int(values[left].argmax())))
    return 1 + int((scores > scores[asked].max()).sum())


ranks = {
    name: [rank_of_best(name != "random", seed) for seed in range(SEEDS)]
    for name in ("Thompson sampling", "random")
}
for name, by_seed in ranks.items():
    print(f"{name}: the best of {ROUNDS * ASKED} digits ranks {by_seed} among {len(x):,}")
