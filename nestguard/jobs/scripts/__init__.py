"""What a command and its scripts do with `claude`, found by reading them. Nothing is run."""
