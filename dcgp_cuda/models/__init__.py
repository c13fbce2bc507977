"""The Gaussian processes, as torch modules on standardised inputs."""
