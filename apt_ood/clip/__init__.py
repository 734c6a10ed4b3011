"""The frozen encoders, on the fast path."""
