"""Figures and the HTML page behind `pastacc-report`."""
