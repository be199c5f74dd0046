"""The chat route of every backend, so that the same tokens give the agent the same reply.

`server.py` renders prompts, compiles grammars and parses replies, and a backend gives it a
`Sampler`, which only draws tokens. `relay.py` is for a server that takes no token ids.
Nothing here needs torch.
"""
