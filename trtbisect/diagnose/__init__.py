"""Name the origins of a failure, and their causes."""
