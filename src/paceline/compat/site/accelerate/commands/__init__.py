"""The `accelerate` command, as Paceline's."""
