"""The parts of `corkage check`."""
