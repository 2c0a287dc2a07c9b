"""Models that do not fit in memory: empty construction, placement, loading and offloading."""
