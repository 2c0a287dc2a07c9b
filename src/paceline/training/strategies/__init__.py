"""How models are trained across the ranks. `base.Strategy` is the seam."""
