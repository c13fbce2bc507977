"""Short runs on whatever GPU there is."""

from dcgp_cuda import train
from dcgp_cuda.data import Images
from dcgp_cuda.models import perturbations
from dcgp_cuda.training.reporting import Reporter
from tests.helpers import stripes

GRAPHED = "Each step replays as one CUDA graph"
DATA = Images.of(*stripes())


def trained(out, settings, data=DATA, **options):
    """The model, and what the run said."""
    notes = []
    model = train(data, out, settings, reporter=Reporter(notes.append), **options)
    return model, "\n".join(notes)


def perturb_few_copies(patch):
    """Fit the novelty score to four copies of each perturbation. A hundred take most of a run."""
    patch.setattr(perturbations, "_EACH_WAY", 2)
    patch.setattr(perturbations, "COPIES", 4 * len(perturbations._PERTURBATIONS))
