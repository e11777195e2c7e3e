"""The three methods, and GradSum, which they share."""
