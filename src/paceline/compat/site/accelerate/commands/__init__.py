"""Paceline's counterparts of this module's names."""
