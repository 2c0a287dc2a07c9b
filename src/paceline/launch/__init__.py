"""Starting, watching and restarting a job's processes.

`agent.run` takes a `Job`. The machines meet (`rendezvous`), and each starts an `Attempt`, which watches its own ranks
(`children`) and hears of the other machines' (`peers`). A rank leaves its exception in an `error_file`, and hears
of another's through its `alarm_pipe`. The attempt ends in a `Verdict`, from which the agent decides whether to start
another. The ranks of that one are forked from the `standby`.
"""
