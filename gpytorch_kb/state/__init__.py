"""What a model holds, apart from GPyTorch: its data, its hyperparameters, and their saved form."""
