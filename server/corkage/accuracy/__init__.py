"""The programs that hold a model to its reference while it serves: spot checks, and the ladder of precisions."""
