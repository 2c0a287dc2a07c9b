"""A run's history: the log that its attempts leave under `project_dir`, and what `paceline report` makes of it.

| File | Its job |
|---|---|
| `meter` | The `Observer` that times a rank's loop |
| `writer` | One attempt's part of the log. Only these two need torch. |
| `log` | The log's format, and reading it |
| `story`, `advice` | From the log to figures, and from those to advice. Both are pure. |
| `wording`, `text`, `page` | The story in a terminal, and as one HTML page |
"""
