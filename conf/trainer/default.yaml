# Arguments of lightning.Trainer. Add any other with +trainer.NAME=VALUE.
accelerator: auto
precision: 32-true
enable_checkpointing: false
enable_model_summary: false
enable_progress_bar: false
