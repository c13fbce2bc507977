"""Dense deep GPs on tables. docs/regression.md is their manual."""
