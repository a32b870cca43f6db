"""Scores a table, or a folder of images, of any length."""
