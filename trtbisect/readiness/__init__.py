"""What stands between a model and a target, found without building."""
