"""The files in which data sets come, and the lists that name them."""
