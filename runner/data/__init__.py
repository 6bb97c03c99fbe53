"""Readers, image decoding, augmentation, samplers and loading."""
