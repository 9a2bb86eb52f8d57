"""From a user's data to a calibrated classifier: choosing how, fitting a head, and training a network."""
