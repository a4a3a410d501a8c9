"""What a model has been told, checked and sorted. None of it depends on a hyperparameter."""
