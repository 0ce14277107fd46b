"""From a request to calls of `Omni.generate`, one prompt's samples at a time, and from their outputs to rollouts."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rollout import schema
from rollout.errors import NoTrajectory
from rollout.families import family_named
from rollout.families.per_prompt import check_count, of_group
from rollout.omni.models import MODELS, Outline, as_stock_pipeline, checkpoint_parameters
from rollout.omni.recording import EMBEDDINGS, ORDER
from rollout.omni.rpc import Output
from rollout.policy import Policy
from rollout.request import Request
from rollout.result import Rollout, samples_of
from rollout.runners import pixels, sound
from rollout.runners.call_inputs import Prompt
from rollout.runners.labels import GroupLabel
from rollout.runners.specs import given_latents, latents_of_group, spec_for
from rollout.runtime.batch import Rows, Share
from rollout.sampling.samplers import BUILT_IN
from rollout.sampling.spec import SamplingSpec

_PROMPT_FIELDS = ("negative_prompt", *EMBEDDINGS)
_PLAIN_PROMPT_FIELDS = tuple(name for name in _PROMPT_FIELDS if "pooled" not in name)
_OURS = (
    "seed",
    "generator",
    "num_outputs_per_prompt",
    "num_inference_steps",
    "output_type",
    "lora_request",
    "lora_scale",
)
# A family's settings that vLLM-Omni has under the same names. All are given, as its defaults are not diffusers'.
_SETTINGS = ("height", "width", "num_frames", "guidance_scale", "guidance_scale_2", "max_sequence_length", "sigmas")
# The inputs that have an effect in a trajectory, where the family takes them. vLLM-Omni reads no others.
_READ = (*_PROMPT_FIELDS, *_SETTINGS, "true_cfg_scale", "latents", "mu")


class GroupCall(NamedTuple):
    label: GroupLabel
    prompt: dict[str, Any]
    parameters: dict[str, Any]
    order: dict[str, Any] | None = None  # for the ranks' recorder, if a trajectory is wanted
    starts: Mapping[int, torch.Tensor] | None = None  # its given latents, by member

    def sampling_parameters(self, rows: Rows) -> dict[str, Any]:
        parameters = dict(self.parameters)
        if "latents" in parameters:
            parameters["latents"] = parameters["latents"][list(rows.samples)]
        if self.order:
            members = [member for _, member in rows.identities()]
            seed, group, _ = self.label.noise(0)
            order = self.order | {"seed": seed, "group": group, "members": members, "latents": self._latents(members)}
            parameters["extra_args"] = {ORDER: order}
        generators = pixels.generators(self.label, rows)
        return parameters | {"num_outputs_per_prompt": len(generators), "generator": generators}

    def rollout(self, output: Output, rows: Rows, policy: Policy, finite: Sequence[bool] | None) -> Rollout:
        audio, rate = sound.waveforms(output.audio, len(rows.samples)), output.audio_rate
        plain = pixels.rollout_of(output.images, self.label, rows, policy, finite, audio=audio, audio_rate=rate)
        if not self.order:
            return plain
        recorded = output.recorded
        spec, conditioning = schema.decode_spec(json.loads(recorded["spec"])), recorded["conditioning"]
        samples = [dataclasses.replace(one, spec=spec, conditioning=conditioning) for one in samples_of(plain)]
        tensors = {
            "media": plain.media,
            "latents": output.latents,
            "log_probs": output.log_probs,
            "final_latents": recorded["final_latents"],
        }
        return Rollout(samples, tensors, policy.version, policy.digest)

    def _latents(self, members: Sequence[int]) -> torch.Tensor | None:
        """With shared noise there are only the first member's."""
        if self.starts is None:
            return None
        return torch.stack([self.starts[member if member in self.starts else 0] for member in members])


def calls_for(request: Request, share: Share, outline: Outline) -> dict[int, GroupCall]:
    """One for each of the share's groups."""
    refused = {
        "branch from a rollout's latents, or decode them": bool(request.starts),
        "take tail_steps": request.tail_steps is not None,
        "take decode=False": not request.decode,
        f"use {request.sampler!r}, or any sampler from register_sampler": request.sampler not in (None, *BUILT_IN),
    }
    if asked := [what for what, present in refused.items() if present]:
        raise ValueError(f"the vllm-omni back end cannot {asked[0]}; use backend='diffusers'")
    embeddings = [name for name in request.inputs or () if name in EMBEDDINGS]
    if embeddings and outline["model"] and outline["stepwise"]:
        raise ValueError(
            f"{embeddings[0]} would be ignored: vLLM-Omni's {outline['name']} does not read it in step mode"
        )
    if pixels.trajectory_fields(request):
        return _recorded_calls(request, share, outline)
    return _plain_calls(request, share, outline)


def _plain_calls(request: Request, share: Share, outline: Outline) -> dict[int, GroupCall]:
    inputs = {name: value for name, value in (request.inputs or {}).items() if name not in _PLAIN_PROMPT_FIELDS}
    if request.prompts is None and "prompt_embeds" not in (request.inputs or {}):
        raise ValueError("the vllm-omni back end needs prompts, or prompt_embeds in inputs")
    if "latents" in inputs and len(inputs["latents"]) != request.size:
        raise ValueError(f"latents has {len(inputs['latents'])} rows for {request.size} samples")
    given = {name: value for name, value in inputs.items() if name != "image"}
    accepted = {*outline["parameters"]} - {*_OURS}
    if unknown := [name for name in given if name not in accepted or "trajectory" in name]:
        raise ValueError(f"{unknown[0]} would be ignored: it is not a sampling parameter that we pass to vLLM-Omni")
    if unread := [name for name in inputs if name in outline.get("unread", ())]:
        raise ValueError(f"{unread[0]} would be ignored: vLLM-Omni's {outline['name']} does not read it")
    fields = {"height": request.height, "width": request.width, "guidance_scale": request.guidance_scale}
    parameters = {name: value for name, value in fields.items() if value is not None} | given
    if outline["model"]:
        parameters = _stock_defaults(request, outline) | parameters
        parameters |= checkpoint_parameters(outline, parameters)
    parameters["num_inference_steps"] = request.steps
    calls = {}
    for group in share.members(request.group_size):
        prompt = _prompt(request, group, outline)
        if "image" in inputs:
            image = Prompt(None, inputs, group, request.groups).part("image", inputs["image"])
            prompt["multi_modal_data"] = {"image": image}
        calls[group] = GroupCall(GroupLabel.of(request, share.ticket, group), prompt, parameters)
    return calls


def _stock_defaults(request: Request, outline: Outline) -> dict[str, Any]:
    """What the stock pipeline takes where a request is silent. An input image decides the size itself."""
    inputs = request.inputs or {}
    fields = {name: inputs.get(name, getattr(request, name)) for name in ("height", "width", "guidance_scale")}
    bare = Request("any", steps=request.steps, seed=0, inputs={"num_frames": inputs.get("num_frames")}, **fields)
    settings = family_named(MODELS[outline["name"]].family).settings(as_stock_pipeline(outline), bare)
    sizes = () if "image" in inputs else ("height", "width")
    return {name: settings[name] for name in ("guidance_scale", "num_frames", *sizes) if name in settings}


def _recorded_calls(request: Request, share: Share, outline: Outline) -> dict[int, GroupCall]:
    if outline["no_trajectory"]:
        raise NoTrajectory(outline["no_trajectory"])
    model = MODELS[outline["name"]]
    inputs = {**model.defaults, **(request.inputs or {})}
    extra_args = inputs.pop("extra_args", {})
    if not isinstance(extra_args, Mapping):
        raise ValueError(f"extra_args must be a dict, not {extra_args!r:.200}")
    if unread := [name for name in extra_args if name not in model.extra_args]:
        raise ValueError(f"{unread[0]} would be ignored: {outline['name']} takes the extra_args {[*model.extra_args]}")
    request = dataclasses.replace(request, inputs=inputs)
    family, pipeline = family_named(model.family), as_stock_pipeline(outline, extra_args.get("flow_shift"))
    if unread := [name for name in inputs if name in family.inputs_of(pipeline) and name not in _READ]:
        raise ValueError(
            f"{unread[0]} would be ignored: vLLM-Omni's {outline['name']} does not read it in a trajectory"
        )
    spec, shape = spec_for(family, pipeline, request, share.total)
    parameters = _parameters(spec, outline) | {"num_inference_steps": request.steps}
    order = {"spec": json.dumps(schema.encode_spec(spec)), "shape": list(shape)}
    given = given_latents(family, pipeline, request, spec.settings, shape)
    calls = {}
    for group, members in share.members(request.group_size).items():
        prompt = _prompt(request, group, outline)
        for name in ("prompt_embeds", "negative_prompt_embeds"):
            if name in prompt:  # Qwen-Image insists on a mask, and the others do not read one
                prompt.setdefault(f"{name}_mask", torch.ones(len(prompt[name]), dtype=torch.int64))
        label = GroupLabel.of(request, share.ticket, group)
        starts = None if given is None else latents_of_group(given, request, group, members)
        calls[group] = GroupCall(label, prompt, parameters, order, starts)
    return calls


def _parameters(spec: SamplingSpec, outline: Outline) -> dict[str, Any]:
    settings = spec.settings
    if settings["guided"] and settings.get("guidance_scale_2", 1) < 1:
        raise ValueError("guidance_scale_2 must be at least 1: vLLM-Omni would take a lower one for 1")
    parameters = {name: settings[name] for name in _SETTINGS if name in settings}
    parameters["true_cfg_scale"] = settings.get("true_cfg_scale") if settings["guided"] else 1.0
    parameters["boundary_ratio"] = outline.get("boundary_ratio")
    if not settings["guided"]:
        parameters.pop("guidance_scale_2", None)  # by itself it would turn vLLM-Omni's guidance on
    return parameters


def _prompt(request: Request, group: int, outline: Outline) -> dict[str, Any]:
    inputs = request.inputs or {}
    names = [name for name in _PROMPT_FIELDS if name in inputs]
    for name in names:
        if not isinstance(inputs[name], str):
            check_count(name, inputs[name], request.groups)
    given = {name: of_group(inputs[name], group) for name in names}
    prompt = {"prompt": of_group(request.prompts, group) or "", **given}
    return MODELS[outline["name"]].adapted(prompt) if outline["model"] else prompt
