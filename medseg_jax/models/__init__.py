"""One adapter per model family, behind the protocol in `protocol.py`."""
