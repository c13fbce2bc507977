"""Asks for the labels of the digits that the model is least sure of, against random ones.

python examples/active_learning.py
"""

import numpy as np
from matplotlib.figure import Figure

from dcgp_cuda import Settings, data, train

ROUNDS, ADDED, SEEDS = 6, 20, 3

pool, test = data.training_part("digits"), data.test_part("digits")


def learning_curve(by_entropy: bool, seed: int) -> list[float]:
    random, settings = np.random.default_rng(seed), Settings(steps=100, validation=0, seed=seed)
    by_class = (np.flatnonzero(pool.labels == digit) for digit in range(10))
    known = np.concatenate([random.permutation(rows)[:3] for rows in by_class])
    model, accuracies = None, []
    for _ in range(ROUNDS):
        model = train(pool[known], settings=settings, start_from=model)
        accuracies.append(model.scores(test)["accuracy"])
        rest = np.setdiff1d(np.arange(len(pool)), known)
        entropy = model.predict(pool[rest]).entropy.numpy()
        worth = entropy if by_entropy else random.random(len(rest))
        known = np.concatenate([known, rest[worth.argsort()[-ADDED:]]])
    return accuracies


axes = (figure := Figure((4.5, 3), layout="constrained")).subplots()
for name in "highest entropy", "random":
    curve = np.mean([learning_curve(name != "random", seed) for seed in range(SEEDS)], 0)
    axes.plot(30 + ADDED * np.arange(ROUNDS), 100 * curve, "o-", label=name)
    print(f"{name}: {curve[-1]:.1%}")
axes.set(xlabel="labelled images", ylabel="test accuracy, %")
axes.legend()
figure.savefig("active_learning.png", dpi=110)
