"""One module for each difference from the reference that is excused."""
