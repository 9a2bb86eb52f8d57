"""The self-contained HTML report and results.json of an evaluation."""
