"""The dashboard: a read-only view of runs, in a browser."""
