"""A chat into the text of a prompt, by the model's own template."""
