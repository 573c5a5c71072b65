"""The functions of `dialects.MEANINGS`, in a file for each fork or layer type."""
