"""From a split pattern to the tables that the scan kernel runs."""
