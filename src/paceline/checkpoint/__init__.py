"""What a checkpoint holds, when one is saved, and how it is loaded. `storage` has the bytes.

- `schedule` is `checkpoint()` and `save_state()`, and `save` is one save.
- `load` is `resume()` and `load_state()`, and `find` picks their checkpoint.
- `components` saves and restores each kind of object, and `run_state` lists them.
"""
