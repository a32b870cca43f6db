"""Holds a reply to a schema, a pattern or a tool's arguments."""
