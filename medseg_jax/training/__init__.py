"""The one training loop. `step` is pure and stands alone; `train` is the whole job."""
