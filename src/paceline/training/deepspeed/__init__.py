"""What DeepSpeed's engine does to an update, for a config that Paceline has translated.

| File | Its job |
|---|---|
| `building` | The config's optimizer and scheduler |
| `schedules` | The curves of DeepSpeed's own schedulers |
| `loss_scale` | Its rule for the loss scale under fp16 |
| `stepping` | Clipping, stepping the schedule and dropping the gradients, with no call in the script |
"""
