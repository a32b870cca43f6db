"""Starts Corkage's processes as forks of a template that has done the imports, which are most of a start's cost.

A fork is a true child of the process that asked for it, with the command line, environment, folder and descriptors
that it would have had. Any other program, and one whose environment would have changed the imports, starts as usual.
"""
