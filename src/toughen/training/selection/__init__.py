"""The evidence from which a task is selected."""
