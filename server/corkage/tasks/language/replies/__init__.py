"""A reply's tokens into its text, its reasoning and its tool calls."""
