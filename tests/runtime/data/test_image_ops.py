import torch

from sista_edge.runtime.data.image_ops import blur_with_constant_sigma, blur_with_tensor_sigma


def test_blurs_agree_within_rounding_error():
    images = torch.rand(3, 3, 32, 32)
    sigmas = (0.5, 1.0, 4.0)
    expected = torch.stack(
        [blur_with_constant_sigma(image, sigma) for image, sigma in zip(images, sigmas, strict=True)]
    )
    torch.testing.assert_close(blur_with_tensor_sigma(images, torch.tensor(sigmas)), expected)


def test_tensor_sigma_of_zero_is_identity():
    images = torch.rand(2, 3, 8, 8)
    assert torch.equal(blur_with_tensor_sigma(images, torch.zeros(1)), images)


def test_tensor_sigma_receives_gradient():
    sigmas = torch.ones(2, requires_grad=True)
    blur_with_tensor_sigma(torch.rand(2, 3, 8, 8), sigmas).var().backward()
    assert (sigmas.grad < 0).all()
