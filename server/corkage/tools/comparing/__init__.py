"""The parts of `corkage compare`."""
