"""The files of a run and of other output directories. No module here imports torch."""
