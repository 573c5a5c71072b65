"""The search space, the study of trials, the ensemble and the results."""
