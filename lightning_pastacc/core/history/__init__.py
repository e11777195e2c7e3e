"""What has happened to the model so far, and how that is stored."""
