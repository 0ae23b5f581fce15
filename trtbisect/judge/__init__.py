"""Hold a candidate's results against the reference's. docs/verdicts.md has the rules."""
