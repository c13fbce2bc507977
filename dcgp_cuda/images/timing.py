"""Finds out how far a timed run will get, as its regularisation must suit that."""

import torch

from ..data import Images
from ..models import initialise
from ..models.preprocessing import Standardise
from ..options import resolved
from ..training.loop import Loop
from ..training.reporting import Reporter
from .model import ImageModel
from .settings import Settings
from .tasks import task_for

_FRACTION, _MIN_MINUTES, _MAX_MINUTES = 0.02, 0.001, 0.02  # the trial's length, beside the run's
_FITTED_IMAGES = 8


def epochs_in_time(images: Images, settings: Settings, device: torch.device) -> float:
    """Time a few steps of a model with random patches, and so estimate the passes of a timed run.

    Args:
        images: The training images.
        settings: The run's, with `minutes`, and with nothing left open.
        device: Where the run will be.
    """
    outputs = len(task_for(settings.likelihood).names_in(images))
    model = initialise.build(settings, images.shape, outputs)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for layer in model.layers:
            layer.z.normal_(generator=generator)
            layer.kernel.log_lengthscale.fill_(2 * layer.z[0].numel()).log_().div_(2)
    standardise = Standardise(images.shape[0], settings.whiten, bool(settings.centre))
    standardise.fit(torch.from_numpy(images[:_FITTED_IMAGES].images))
    predictor = ImageModel.around(model, standardise, images, settings).to(device)

    minutes, rates = resolved(settings.minutes), []
    length = min(max(_FRACTION * minutes, _MIN_MINUTES), _MAX_MINUTES)
    step = predictor.training_step(images, settings.updated(minutes=length, learning_rate=1e-12))
    reporter = Reporter(progress=lambda _, record: rates.append(record["images_per_second"]))
    Loop(step, reporter=reporter).run()
    return 60 * minutes * rates[-1] / len(images)
