"""Models that generate text, speech and images. Each runs in a process of its own, which all workers share."""
