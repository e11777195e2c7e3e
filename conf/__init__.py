"""Hydra config groups, installed as `lightning_pastacc.conf`."""
