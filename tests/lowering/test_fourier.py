import pytest
import torch
from torch import fft
from torch.export import Dim

import pumice
from tests.lowering.tables import check_table, named
from tests.support import check


def test_real_transforms():
    table = named(fft, "fft rfft ihfft rfft2 fftn") | {
        "padded": lambda x: fft.rfft(x, 9, dim=0, norm="ortho"),
        "cropped": lambda x: fft.rfftn(x, (2, 1), (2, 0), norm="forward"),
    }
    check_table(table, torch.randn(3, 5, 6))


def test_complex_transforms():
    table = named(fft, "fft ifft irfft hfft ifft2 irfftn") | {
        "odd": lambda z: fft.irfft(z, 7, dim=1, norm="ortho"),
        "padded": lambda z: fft.irfft(z, 14),
    }
    check_table(table, torch.randn(3, 5, 4, dtype=torch.complex64))


def test_float64():
    check(lambda x: fft.irfft(fft.rfft(x) * 2j), torch.randn(2, 12, dtype=torch.float64), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("length", [2048, 1031], ids=["factored", "prime"])
def test_long_transforms(length):
    def model(x):
        spectrum = fft.rfft(x, norm="ortho")
        return spectrum, fft.irfft(spectrum * 1j, length, norm="ortho")

    check(model, torch.randn(2, length))


def test_a_huge_prime_length_is_declined():
    with pytest.raises(pumice.LoweringError, match="prime factor 65537"):
        check(fft.rfft, torch.randn(65537))


def test_dynamic_length():
    def model(x):
        return fft.fft2(x).real, fft.irfft(x * 1j, dim=0)

    check(model, torch.randn(6, 4), dynamic_shapes=({0: Dim.DYNAMIC},), more_inputs=[(torch.randn(11, 4),)])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_spectrogram_is_one_exact_product(precision):
    window = torch.hann_window(400)

    def model(audio):
        return torch.stft(audio, 400, 160, window=window, return_complex=True).abs().square()

    sizes = {"dynamic_shapes": ({0: Dim.DYNAMIC},), "more_inputs": [(torch.randn(2345),)]}
    program = check(model, torch.randn(1600), precision=precision, rtol=1e-4, atol=1e-3, **sizes)
    assert program.report().dispatches <= 3
