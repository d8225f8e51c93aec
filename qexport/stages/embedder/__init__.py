"""The stages of an embedding model that differ from those of a model that generates text."""
