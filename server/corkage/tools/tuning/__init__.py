"""The parts of `corkage tune`."""
