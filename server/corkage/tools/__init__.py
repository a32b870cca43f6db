"""What the commands do besides reading flags and printing: tuning, scoring, checking, comparing and measuring."""
