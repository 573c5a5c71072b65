"""pycaffe's interface over Cupresso."""
