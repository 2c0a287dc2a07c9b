"""The launcher's side of a job: starting its processes, watching them, and starting them again."""
