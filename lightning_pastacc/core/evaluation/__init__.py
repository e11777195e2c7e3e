"""Running a model on past samples, and keeping its results true of today's data."""
