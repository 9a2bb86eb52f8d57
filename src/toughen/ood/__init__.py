"""Out-of-distribution (OOD) detection: scores, reference statistics, calibration and the `Detector`."""
