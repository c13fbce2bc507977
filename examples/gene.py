"""Gene 937 of Della Gatta and colleagues: what the exact GP finds depends on where it starts.

python examples/gene.py della_gatta_gene937.csv    # columns: time, expression
"""

import sys

import torch

from dcgp_cuda import ExactGP, RegressionSettings, Table, regress
from dcgp_cuda.plots.canvas import panels
from dcgp_cuda.plots.regression import comparison

table = Table.read(sys.argv[1], "expression")
x, y = torch.tensor(table.x), torch.tensor((table.y - table.y.mean()) / table.y.std())
minutes = torch.linspace(-20, 260, 200).double()

figure, (row,) = panels(1, 3, 3.2, 2.6)
for axes, (lengthscale, noise) in zip(row, [(50, 1.0), (2000, 1.0), (20, 0.001)], strict=True):
    model = ExactGP(x, y, lengthscale, noise=noise)
    likelihood = model.optimise()
    model.requires_grad_(False)
    print(
        f"From {lengthscale} minutes and noise {noise}: {model.lengthscale.item():.1f} minutes, "
        f"variance {model.variance:.2g}, noise {model.noise:.2g}, log likelihood {likelihood:.2f}"
    )
    mean, covariance = model.predict_f(minutes[:, None])
    mean, sd = mean[:, 0], (covariance.diagonal() + model.noise).sqrt()
    axes.fill_between(minutes, mean - 2 * sd, mean + 2 * sd, alpha=0.25, linewidth=0)
    axes.plot(minutes, mean, "-", x, y, "k.")
    axes.set(title=f"From {lengthscale} minutes: {likelihood:.2f}", xlabel="time")
figure.savefig("gene-optima.png")

exact = regress(table, settings=RegressionSettings(layers=0))
comparison(exact, regress(table), table).savefig("gene.png")
