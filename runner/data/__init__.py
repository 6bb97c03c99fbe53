"""Splits of images, whatever their kind of label: holding out, checking, decoding and augmenting them."""
