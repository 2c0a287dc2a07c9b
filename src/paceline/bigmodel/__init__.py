"""Models that do not fit in memory. A model goes through four stages:

1. It is built without weights: `empty`.
2. Its parts are given devices: `sizes`, `budgets`, `placement` and `device_map`.
3. A checkpoint is loaded into the parts that stay in memory: `load_checkpoint`, over `formats` and `mapped`.
4. It is dispatched: `dispatch` has `collect` find the offloaded weights, and `attach` put hooks on the modules.

During a call, `hooks` runs each module's hook. That of `align` lends the module its weights, which it takes from the
mappings of `offload`. `prefetch` and `cpu_fast_path` only make this faster.

An offloaded weight's *slot*, its place in its module, holds a *placeholder* on the meta device between calls.
"""
