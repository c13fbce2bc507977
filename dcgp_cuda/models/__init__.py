"""The Gaussian processes, as torch modules on standardised inputs."""

import lazy_loader

# The package offers these two modules under its own name, so they must be attributes here.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["initialise", "priors"])
