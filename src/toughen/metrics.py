"""Metrics for out-of-distribution (OOD) scores. A higher score always means more likely unknown."""

from toughen.evaluation.metrics import auroc, fpr95, roc_curve

__all__ = ["auroc", "fpr95", "roc_curve"]
