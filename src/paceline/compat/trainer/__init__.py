"""Paceline's guarantees for transformers' `Trainer`, whose loop stays its own.

| File | Its job |
|---|---|
| `private` | The only one that names what is private in `Trainer` |
| `attach` | Getting into `Trainer.train` |
| `session` | One call of that: what is done around each of `Trainer`'s steps |
| `layout`, `windows` | How an update lies on the ranks, and running one that does not lie in `Trainer`'s way |
| `sequences`, `exports` | Context parallelism; the type in an exported model's config |
| `progress` | The `Component` for where the run stands |
| `saves`, `deferred` | One save, and moving its large writes to the background |
| `folders`, `choice` | The checkpoint folders, and which of them to resume from |
| `rescue` | The save at a failure |
| `custody`, `mirror` | What is done around a save, and the copies in a bucket |
"""
