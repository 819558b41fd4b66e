"""The models in ordinary PyTorch: references for parity and peers for speed. Needs the `torch` extra."""
