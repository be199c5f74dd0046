"""How a conversation becomes a model's prompt, and a reply becomes content, thinking and calls.

`formats.py` is what the rest of rftkit uses. `families.py` lists the ways of writing calls and
thinking, and `templates.py` finds a model's by trying its chat template.
"""
