"""Context parallelism: each rank of the topology's `sequence` group has one stretch of a batch's sequences.

| File | Its job |
|---|---|
| `splitter` | The block of `maybe_context_parallel`, and backward passes in it |
| `watch` | Finding the calls that work along the sequence |
| `attention` | Attention over the whole sequence, by all-to-all |
| `transformers_models` | The masks and the inputs of transformers' models |
| `empty_loss` | The backward pass of a rank that has no token to learn from |
"""
