"""The layers of the edge detectors HED and RCF."""
