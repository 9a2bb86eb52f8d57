"""RFC and APR, through the public transforms, compared with their formulas in torch.fft. One core.

    python benchmarks/frequency.py [--save]

The baselines get precomputed pairs and masks, and the RFC baseline computes both outputs of a pair at once.
"""

import torch
from timing import measure_min_seconds, publish_results

import toughen
from toughen.core.memory import disable_heap_trimming

# (batch_size, height, width, radius)
CASES = [(256, 32, 32, 4), (16, 32, 32, 4), (64, 97, 131, 12.5), (32, 224, 224, 28), (32, 224, 224, 100)]


def build_low_pass_mask(height: int, width: int, radius: float) -> torch.Tensor:
    rows, columns = (torch.fft.fftfreq(length, 1 / length) for length in (height, width))
    return (torch.hypot(rows[:, None], columns) < radius).float()


def apply_rfc_with_rfft2(x: torch.Tensor, y: torch.Tensor, half_mask: torch.Tensor) -> torch.Tensor:
    difference = torch.fft.irfft2(torch.fft.rfft2(x - y) * half_mask, s=x.shape[-2:])
    return torch.cat([y + difference, x - difference]).clamp_(0, 1)


def apply_apr_formula(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    phase, amplitude = torch.fft.fftn(x, dim=(1, 2, 3)).angle(), torch.fft.fftn(y, dim=(1, 2, 3)).abs()
    return torch.fft.ifftn(amplitude * torch.exp(1j * phase), dim=(1, 2, 3)).real.clamp(0, 1)


def measure_case(batch_size: int, height: int, width: int, radius: float) -> dict:
    images, labels = torch.rand(batch_size, 3, height, width), torch.arange(batch_size) % 4
    (x, y), mix_sources = images.chunk(2), images.roll(1, 0)
    half_mask = build_low_pass_mask(height, width, radius)[:, : width // 2 + 1].contiguous()
    rfc, apr = toughen.RFC(radius, p=1), toughen.APR(p=1)
    seconds = measure_min_seconds(
        {
            "RFC": lambda: rfc(images, labels),
            "RFC by rfft2": lambda: apply_rfc_with_rfft2(x, y, half_mask),
            "APR": lambda: apr(images, labels),
            "APR as written": lambda: apply_apr_formula(images, mix_sources),
        },
        rounds=12 if height < 64 else 1,
    )
    comparisons = [("RFC", "RFC by rfft2"), ("APR", "APR as written")]
    return {
        "case": f"{batch_size} images of {height}x{width}, radius {radius}",
        "microseconds_per_image": {name: round(duration / batch_size * 1e6, 1) for name, duration in seconds.items()},
        "ratios": {
            f"{name} / {baseline}": round(seconds[baseline] / seconds[name], 2) for name, baseline in comparisons
        },
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    disable_heap_trimming()
    publish_results("frequency", {"cases": [measure_case(*case) for case in CASES]})
