"""The hyperparameters, the objective, and the search for its maximum."""
