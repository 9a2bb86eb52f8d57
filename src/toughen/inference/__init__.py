"""Prediction without torch: region proposers, the backend protocol, `Predictor` and the row writers."""
