"""The queue in front of each servable, and the rules that form batches from it."""
