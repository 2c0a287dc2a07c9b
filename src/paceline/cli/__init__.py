"""The `paceline` command. Nothing here imports torch until a subcommand needs it.

Each subcommand is a module with `add_arguments(parser)` and `run(options)`, which returns the exit code. The first line
of its docstring is its help, and `main` lists it.

A launch's options are in the table of `settings`. `precedence` merges those of the flags, the scheduler and the
`config_file`, and `launch_job` makes the `Job` that `paceline.launch` runs.
"""
