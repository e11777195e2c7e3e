"""All that the engine knows of a live model: running it, its weights and gradients, and its ranks."""
