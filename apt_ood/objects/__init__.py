"""APLGOS, the OOD object detector."""
