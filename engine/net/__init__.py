"""Building a net from its prototxt, and loading its weights."""
