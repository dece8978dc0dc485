"""Pixel statistics of images, and the findings about colour, blur, noise and compression that they support."""
