"""Dataset indexing from directories and label tables, decoded image storage, and splits."""
