"""The layers of the fork of PSPNet and ICNet, which takes some from DeepLab and from TSN."""
