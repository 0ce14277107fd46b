"""The sound in a stock pipeline's output."""

import operator
from typing import Any

import torch

# Where pipelines keep the rate of what they give. A vocoder's can differ from its autoencoder's.
_RATES = (
    "vocoder.config.output_sampling_rate",
    "audio_sample_rate",
    "vocoder.config.sampling_rate",
    "vae.config.sampling_rate",
    "sample_rate",
)


def of_output(output: Any, count: int) -> torch.Tensor | None:
    return waveforms(getattr(output, "audio", getattr(output, "audios", None)), count)


def waveforms(audio: Any, count: int) -> torch.Tensor | None:
    """[count, channels, samples], in float32 on the host."""
    if audio is None:
        return None
    audio = torch.as_tensor(audio).to("cpu", torch.float32)
    return audio.reshape(count, -1, audio.shape[-1])


def rate(pipeline: Any) -> int | None:
    """Samples a second, if the pipeline says."""
    for path in _RATES:
        try:
            return int(operator.attrgetter(path)(pipeline))
        except (AttributeError, TypeError):
            continue
    return None
