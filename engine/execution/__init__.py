"""Running a net's forward and backward passes on a device."""
