"""DeepSpeed's configs, which Paceline translates. DeepSpeed itself is never imported.

| File | Its job |
|---|---|
| `files` | From a path or a text to a dict |
| `values`, `keys` | Which keys there are, which are refused, and how their values are read |
| `plugin` | Accelerate's classes, in which a script gives a config |
| `translation` | From a config to Paceline's own settings |

The command line checks a file with the first three, which import no torch.
"""
