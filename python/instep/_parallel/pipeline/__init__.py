"""The pipeline axis."""
