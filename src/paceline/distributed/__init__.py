"""A job's processes, and what they say to each other.

- `process` joins the job, and `topology` says which of its ranks belong together.
- `objects` sends Python values, in the bytes of `wire`. `collectives` works on nested tensors.
- `partial_state` and `functions` are the public forms of these.
- `watchdog` reports a long wait, and `debug` stops at calls that differ between ranks.
"""
