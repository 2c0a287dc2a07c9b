"""Prepared loaders: what each rank reads, and where it stands."""
