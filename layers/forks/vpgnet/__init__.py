"""The layers of VPGNet, which finds lanes and road markings."""
