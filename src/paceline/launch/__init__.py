"""Starting, watching and restarting a job's processes."""
