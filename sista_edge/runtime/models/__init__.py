"""The networks. StyleGAN2 images are N×3×H×W floats, nominally from -1 to 1.

The names of attributes that hold parameters, buffers or submodules are safetensors keys in stored bundles.

Shapes use N for the batch size, I and O for input and output channels, L for the latent size, and S for the
number of rows in a W+ code.
"""
