"""The code that runs beside an agent: it loads the handler and calls it.

It is also executed in the agent's own environment, which may have no rftkit. So it imports the
standard library alone, and its own modules by relative name.
"""
