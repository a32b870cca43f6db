"""The `corkage` command: flags, wiring and signals."""
