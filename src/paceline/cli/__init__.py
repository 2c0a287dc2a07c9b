"""The `paceline` command. Nothing here imports torch until a subcommand needs it."""
