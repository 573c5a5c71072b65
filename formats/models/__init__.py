"""The files of blobs, weights and solver states."""
