"""Checkpoints in object stores.

| File | Its job |
|---|---|
| `storage` | `Storage` over a bucket, and the layout of its objects |
| `drafts`, `stored` | One save; one load |
| `claim` | Keeping a second job out |
| `client` | Requests, their retries and their errors |
| `helper` | The process that makes the requests, with obstore |
"""
