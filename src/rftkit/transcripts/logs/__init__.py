"""Logged model calls: each is translated, and those of one trace are joined into conversations."""
