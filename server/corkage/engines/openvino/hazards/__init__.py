"""Finds, from a model's graph, the inputs on which OpenVINO would give a wrong answer, so that they can be refused.

Each module lists what is known to be safe, and treats every other operation as a hazard.
"""
