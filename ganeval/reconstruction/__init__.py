"""ReconstructionError: how far an image-to-image generator's outputs are from their targets."""
