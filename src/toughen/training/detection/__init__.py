"""Training the detector of `train --detect`."""
