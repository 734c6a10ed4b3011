"""What build_aux.py reads, measures and drops."""
