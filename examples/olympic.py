"""The Olympic marathon: 1904 was an outlier, and the deep GP widens its error bars only there.

python examples/olympic.py olympic_marathon_men.csv    # columns: year, pace
"""

import sys

from dcgp_cuda import RegressionSettings, Table, regress
from dcgp_cuda.plots.regression import comparison

table = Table.read(sys.argv[1], "pace")
exact = regress(table, settings=RegressionSettings(layers=0))
deep = regress(table)

for name, model in ("Exact GP", exact), ("Deep GP", deep):
    early, *late = model.predict([1904, *range(1984, 2025, 4)]).variance.sqrt().flatten()
    print(f"{name}: sd {early:.3f} min/km in 1904, and at most {max(late):.3f} after 1980")
comparison(exact, deep, table).savefig("olympic.png")
