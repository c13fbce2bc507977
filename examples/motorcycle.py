"""A simulated motorcycle crash: quiet before the impact, and noisy after. Default settings.

python examples/motorcycle.py mcycle.csv    # columns: times, accel
"""

import sys

import numpy as np
import torch

from dcgp_cuda import RegressionSettings, Table, regress
from dcgp_cuda.plots.regression import comparison

table = Table.read(sys.argv[1], "accel")
folds = np.arange(len(table)) % 5
models = []
for name, settings in ("Exact GP", RegressionSettings(layers=0)), ("Deep GP", RegressionSettings()):
    densities = []
    for fold in range(5):
        model, test = regress(table[folds != fold], settings=settings), table[folds == fold]
        densities.append(model.log_density(test.x, test.y))
    models.append(regress(table, settings=settings))
    early, late = models[-1].predict([8, 30]).variance.sqrt().flatten()
    print(
        f"{name}: sd {early:.1f} g at 8 ms and {late:.1f} g at 30 ms; "
        f"five-fold log density {torch.cat(densities).mean():.3f}"
    )
comparison(*models, table).savefig("motorcycle.png")
