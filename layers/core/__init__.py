"""What all layers build on: the base class, the registry, blobs and fillers."""
