"""`checkpoint(on_failure=True)`: when a rank fails, the survivors save the last finished update.

An update is *finished* once the loop's body has come to `checkpoint()`. Each rank then takes a *mark*: all that a save
would hold, kept in memory. A failure is never answered with the run as it is, which may be in the middle of a step.

| File | Its job |
|---|---|
| `marks` | Taking a mark, and turning one into a snapshot |
| `model_tensors`, `optimizer_states` | Getting the large states quickly |
| `keeper` | Keeping a mark as it was |
| `own_state`, `losses` | What no other rank has a copy of; leaving that in the job's store; naming what is lost |
| `roll_call` | Who has survived, and which mark they save. The decision is a pure function. |
| `rescue`, `survivors` | The save, which is an ordinary one among the survivors, in the thread of `distributed.alarm` |
| `project` | What a loop that calls `checkpoint()` adds to that. `compat.trainer.rescue` is its twin for `Trainer`. |
"""
