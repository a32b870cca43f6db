"""Writes the grammar for a JSON schema or a pattern. A grammar may allow too much, and never too little.

The library's own translations leave out valid values, and nothing bounds what they cost. So it is given only rules.
"""
