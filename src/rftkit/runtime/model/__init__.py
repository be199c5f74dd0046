"""Gets a reply from the model server, or from a model that answers in its place."""
