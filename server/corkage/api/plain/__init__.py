"""Inference without KServe's JSON: a file, a form or values by name go in, and values by name come out."""
