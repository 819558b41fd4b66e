"""What a training step will cost on a GPU, found by compiling it for one that is not there."""
