"""The engine: torch and maths, no Lightning."""
