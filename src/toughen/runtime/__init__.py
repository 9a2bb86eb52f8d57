"""Infrastructure that needs torch: devices and process groups, seeds, tensor files and image tensors."""
