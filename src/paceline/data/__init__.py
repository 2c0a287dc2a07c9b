"""Prepared loaders: what each rank reads, and where it stands.

`registry` prepares a `loader`. Its `spec` picks a `batch_source` (`map_style` or `stream`) and a `distribution`. Its
`iterator` joins those, and commits each step to the `cursor`, which a checkpoint stores as a `state`.
"""
