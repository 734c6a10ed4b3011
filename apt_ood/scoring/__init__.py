"""From features to scores, metrics, thresholds and verdicts."""
