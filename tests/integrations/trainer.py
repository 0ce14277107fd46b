"""A trainer that speaks VeRL-Omni's protocol, made of PEFT, the stock pipelines and the papers' formulas."""

import math

import numpy as np
import peft
import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift

from tests.support import tiny
from tests.support.adapters import ATTENTION, randomise

ARCHITECTURES = {"qwen": "QwenImagePipeline", "sd35": "StableDiffusion3Pipeline"}
PIPELINE = {"height": 32, "width": 32, "num_inference_steps": 6, "max_sequence_length": 200}
ALGO = {"noise_level": 0.8, "sde_type": "sde", "sde_window_size": 2, "sde_window_range": [0, 5]}
PARAMS = PIPELINE | ALGO | {"true_cfg_scale": 3.0, "guidance_scale": 3.0, "logprobs": True, "seed": 0}


class Trainer:
    def __init__(self, name, seed=0, targets=ATTENTION, dtype=torch.float32):
        self.name, self.dtype, self.pipeline = name, dtype, tiny.make(name)
        self.model = self.pipeline.transformer
        self.model.add_adapter(peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets))
        torch.nn.Module.to(randomise(self.model, seed), dtype)

    @property
    def config(self):
        return self.model.peft_config["default"].to_dict()

    def tensors(self):
        return {f"transformer.{name}": one for name, one in peft.get_peft_model_state_dict(self.model).items()}

    def call(self, text="a cat", negative="blurry", request_id="one", **params):
        """The arguments of a server's `generate`."""
        call = {"request_id": request_id, "sampling_params": PARAMS | params, "image_data": None, "video_data": None}
        for side, words in (("", text), ("negative_", negative)):
            if words is not None and self.name == "qwen":
                templated = self.pipeline.prompt_template_encode.format(words)
                call[f"{side}prompt_ids"] = self.pipeline.tokenizer(templated).input_ids
            elif words is not None:
                clip, t5 = self.pipeline.tokenizer(words).input_ids, self.pipeline.tokenizer_3(words).input_ids
                call |= {f"{side}prompt_ids": clip, f"{side}extra_prompt_ids": {"clip": clip, "t5": t5}}
        return call

    def scheduler(self, steps):
        scheduler = self.pipeline.scheduler
        if self.name == "qwen":
            mu = calculate_shift(4, 256, scheduler.config.max_image_seq_len, 0.5, scheduler.config.max_shift)
            scheduler.set_timesteps(steps, sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
        else:
            scheduler.set_timesteps(steps)
        return scheduler

    def steps_of(self, output, steps=6):
        """By exact timestep, as VeRL-Omni finds them."""
        timesteps = self.scheduler(steps).timesteps.tolist()
        return [timesteps.index(timestep) for timestep in output.extra_fields["all_timesteps"].tolist()]

    @torch.no_grad()
    def gap(self, output, **params):
        """The largest difference between the answer's log-probs and those of its own fields."""
        params, fields = PARAMS | params, output.extra_fields
        sigmas = self.scheduler(params["num_inference_steps"]).sigmas.tolist()
        scores = []
        for column, step in enumerate(self.steps_of(output, params["num_inference_steps"])):
            x, landed = fields["all_latents"][column : column + 2]
            velocity = self._guided(x, fields["all_timesteps"][[column]], fields, params)
            scores.append(_score(x.double(), velocity.double(), landed.double(), sigmas, step, params))
        return (torch.stack(scores) - output.log_probs).abs().max().item()

    def _guided(self, x, timestep, fields, params):
        positive = self._predict(x, timestep, fields, "")
        if (scale := params["true_cfg_scale" if self.name == "qwen" else "guidance_scale"] or 0) <= 1:
            return positive
        negative = self._predict(x, timestep, fields, "negative_")
        mixed = negative + scale * (positive - negative)
        if self.name == "qwen":
            return mixed * (positive.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True))
        return mixed

    def _predict(self, x, timestep, fields, side):
        """FSDP narrows each input as it is given."""
        inputs = {"hidden_states": x[None], "encoder_hidden_states": fields[f"{side}prompt_embeds"][None]}
        if self.name == "qwen":
            inputs, more = inputs | {"timestep": timestep / 1000}, {"img_shapes": [[(1, 2, 2)]]}
        else:
            pooled = fields[f"{side}pooled_prompt_embeds"][None]
            inputs, more = inputs | {"timestep": timestep, "pooled_projections": pooled}, {}
        return self.model(**{name: one.to(self.dtype) for name, one in inputs.items()}, **more).sample[0]


def _score(x, velocity, landed, sigmas, step, params):
    sigma, then, eta = sigmas[step], sigmas[step + 1], params["noise_level"]
    clean, noise = x - sigma * velocity, x + (1 - sigma) * velocity
    if params["sde_type"] == "cps":
        mean = (1 - then) * clean + then * math.cos(eta * math.pi / 2) * noise
        return -(landed - mean).square().mean()
    diffusion = eta * math.sqrt(sigma / (1 - sigmas[max(step, 1)])) if params["sde_type"] == "sde" else eta
    mean = x - (sigma - then) * (velocity + diffusion**2 / 2 * noise / sigma)
    return torch.distributions.Normal(mean, diffusion * math.sqrt(sigma - then)).log_prob(landed).mean()
