"""What should be served, what is, and the steps from one to the other."""
