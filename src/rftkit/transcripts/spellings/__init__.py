"""Other tools' ways of writing a conversation, turned into those that the gateway translates."""
