"""A step whose two levels overlap a little. Four layers make a jump that one GP cannot.

python examples/step.py
"""

import numpy as np

from dcgp_cuda import RegressionSettings, Table, regress
from dcgp_cuda.plots.regression import comparison

x = np.concatenate([np.linspace(-1, 0.05, 25), np.linspace(-0.05, 1, 25)])
table = Table.of(x, np.repeat([0.0, 1.0], 25))
exact = regress(table, settings=RegressionSettings(layers=0))
deep = regress(table, settings=RegressionSettings(layers=4))

for name, model in ("Exact GP", exact), ("Deep GP", deep):
    draws = model.sample(x, 1000).numpy()
    near = np.mean(np.minimum(abs(draws), abs(draws - 1)) < 0.1)
    sd = model.predict(x[abs(x) > 0.35]).variance.sqrt()
    print(
        f"{name}: {near:.1%} of samples lie within 0.1 of 0 or 1; "
        f"beyond ±0.35, the sd is {sd.min():.3f} to {sd.max():.3f}"
    )
comparison(exact, deep, table).savefig("step.png")
