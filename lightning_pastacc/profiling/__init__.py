"""Weight statistics, final-accuracy forecasts and rankings."""
