"""Pure functions from counts to a mixture, which `plan` and `run` share. They know no files and no engine."""
