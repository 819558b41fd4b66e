"""The one training loop. `step` is pure and stands alone; `loop` takes a run to its end."""
