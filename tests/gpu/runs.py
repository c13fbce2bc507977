"""Short runs on whatever GPU there is."""

from dcgp_cuda import train
from dcgp_cuda.data import Images
from dcgp_cuda.training.reporting import Reporter
from tests.helpers import stripes

GRAPHED = "Each step replays as one CUDA graph"
DATA = Images.of(*stripes())


def trained(out, settings, data=DATA, **options):
    """The model, and what the run said."""
    notes = []
    model = train(data, out, settings, reporter=Reporter(notes.append), **options)
    return model, "\n".join(notes)
