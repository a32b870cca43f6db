"""What one process serves: the records of each name, the replicas, and what observes their answers."""
