"""Building, training and storing one candidate net."""
