"""GPyTorch modules and BoTorch contracts over the processes. No other package uses the hosts' private names."""
