"""Measures what a cast does to a tensor. The figures stay on its device."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

FP8_OF_OPERAND = {
    "input": torch.float8_e4m3fn,
    "weight": torch.float8_e4m3fn,
    "grad_output": torch.float8_e5m2,
}


@dataclass(frozen=True)
class CastError:
    scale: float
    """With one scale for each row, the smallest."""
    flushed: float
    """The share of the non-zero values that become zero."""
    saturated: float
    """The share of all values that are beyond the format's range."""
    snr_db: float
    rows_lost: float
    """The share of the non-zero rows, or of columns if that is larger, that lose half their energy."""

    @classmethod
    def of(cls, figures: list[float]) -> CastError:
        scale, flushed, saturated, noise_share, rows_lost = figures
        # 150 dB is beyond float32's own precision, and stands for a cast that loses nothing.
        return cls(scale, flushed, saturated, -10 * math.log10(max(noise_share, 1e-15)), rows_lost)

    @property
    def badness(self) -> tuple[float, float]:
        # An outlier that flushes all else has a fine signal-to-noise ratio, so that comes last.
        return round(self.flushed + self.saturated + self.rows_lost, 3), -self.snr_db


def measure_cast(original: Tensor, scale: Tensor, result: Tensor, by_columns_too: bool) -> Tensor:
    """The figures of `CastError.of`, where `result` is `original * scale` in a small format."""
    limit = torch.finfo(result.dtype).max
    scaled = original.float() * scale
    # Relative to the largest value, so that no square overflows.
    peak = scaled.abs().amax().clamp(min=1e-30)
    signal = (scaled / peak).square().reshape(-1, scaled.shape[-1])
    noise = ((scaled - result.float()) / peak).square().reshape(signal.shape)
    nonzero = original != 0
    lost = [_share(noise.sum(axis) > signal.sum(axis) / 2, signal.sum(axis) > 0) for axis in (1, 0)]
    return torch.stack(
        [
            scale.float().amin(),
            _share(nonzero & (result.float() == 0), nonzero),
            (scaled.abs() > limit * 1.001).float().mean(),
            noise.sum() / signal.sum().clamp(min=1e-30),
            torch.maximum(*lost) if by_columns_too else lost[0],
        ]
    )


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return part.sum() / whole.sum().clamp(min=1)


def cast_as_if(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scale and result of a cast: for fp8 with one scale that fits the largest value, for fp16 none."""
    limit = torch.finfo(dtype).max
    peak = tensor.abs().amax().float()
    scale = torch.ones_like(peak) if dtype is torch.float16 else limit / peak.clamp(min=1e-12)
    return scale, (tensor.float() * scale).clamp(-limit, limit).to(dtype)
