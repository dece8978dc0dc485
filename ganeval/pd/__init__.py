"""PD: a per-pixel error detector, after the paper "Detecting GAN generated errors"."""
