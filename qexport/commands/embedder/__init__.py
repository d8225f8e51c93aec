"""What the commands do with an embedding model."""
