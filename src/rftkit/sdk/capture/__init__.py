"""Saves production calls, and the feedback on them, where `RFT_CAPTURE` says."""
