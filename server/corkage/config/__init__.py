"""What users write: config.json, and the settings that the flags share with it."""
