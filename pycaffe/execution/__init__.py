"""How pycaffe shows every blob of a net whose passes run fused."""
