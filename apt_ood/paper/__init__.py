"""The APT paper's data sets, experiments and printed figures."""
