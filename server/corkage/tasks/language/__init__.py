"""Language models. The engine deals only in tokens, and everything that concerns text is here."""
