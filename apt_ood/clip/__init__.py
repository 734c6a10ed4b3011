"""The frozen encoders, on the fast path."""

import warnings

with warnings.catch_warnings(action="ignore"):  # clip-anytorch imports pkg_resources, which is deprecated
    import clip  # noqa: F401
