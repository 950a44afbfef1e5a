"""Grammars: from a JSON Schema, GBNF or a regular expression to llguidance, with a bound on its work.

It imports no other folder of this package.
"""
