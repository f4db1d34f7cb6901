"""Decoding, finding and transforming images.

Only `augmentation`, `image_ops`, `image_store` and `tensors` import torch.
"""
