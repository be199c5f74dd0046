"""The part of rftkit that runs inside the agent. Its public names are in `rftkit`."""
