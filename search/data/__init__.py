"""The series and targets of a search, and the checks of its arguments."""
