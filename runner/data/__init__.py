"""Splits of images and labels: holding out, checking, decoding and augmenting them."""
