"""Files of time series."""
