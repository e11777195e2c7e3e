"""The Lightning callback, its logs, and what each strategy and precision needs."""
