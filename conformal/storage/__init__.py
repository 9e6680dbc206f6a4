"""Containers for example data: a column table and a vector store."""
