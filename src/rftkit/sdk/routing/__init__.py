"""Decides who answers a model call. Every adapter asks here, and none decides for itself."""
