"""The description in a rollout file, field by field. The keys here are the format: no class's names reach a file."""

from collections.abc import Mapping
from typing import Any

from rollout.sampling.precision import Precision
from rollout.sampling.recipe import Conditioning, Recipe, Sample
from rollout.sampling.schedule import Schedule

FORMAT = 1
Row = dict[str, Any]


def encode_sample(sample: Sample, recipe: int | None, conditioning: int | None) -> Row:
    """What samples share is stored once, and a sample has its number."""
    return {
        "request": sample.request,
        "seed": sample.seed,
        "prompt": sample.prompt,
        "group": sample.group,
        "member": sample.member,
        "batch": sample.batch,
        "position": sample.position,
        "recipe": recipe,
        "conditioning": conditioning,
    }


def decode_sample(row: Row, recipes: Mapping[int, Recipe], conditionings: Mapping[int, Conditioning]) -> Sample:
    return Sample(
        request=row["request"],
        seed=row["seed"],
        prompt=row["prompt"],
        group=row["group"],
        member=row["member"],
        batch=row["batch"],
        position=row["position"],
        recipe=None if row["recipe"] is None else recipes[row["recipe"]],
        conditioning={} if row["conditioning"] is None else conditionings[row["conditioning"]],
    )


def encode_recipe(recipe: Recipe) -> Row:
    schedule, precision = recipe.schedule, recipe.precision
    return {
        "family": recipe.family,
        "settings": recipe.settings,
        "schedule": {
            "timesteps": schedule.timesteps,
            "sigmas": schedule.sigmas,
            "prediction": schedule.prediction,
            "train_steps": schedule.train_steps,
            "alphas": schedule.alphas,
            "all_alphas": schedule.all_alphas,
            "clip": schedule.clip,
        },
        "sampler": recipe.sampler,
        "eta": recipe.eta,
        "window": recipe.window,
        "shared_noise": recipe.shared_noise,
        "precision": {
            "autocast": precision.autocast,
            "tf32_matmul": precision.tf32_matmul,
            "tf32_convolution": precision.tf32_convolution,
            "cpu_matmul": precision.cpu_matmul,
            "threads": precision.threads,
        },
        "exact": recipe.exact,
    }


def decode_recipe(row: Row) -> Recipe:
    schedule, precision = row["schedule"], row["precision"]
    start, stop = row["window"]
    return Recipe(
        family=row["family"],
        settings=row["settings"],
        schedule=Schedule(
            timesteps=tuple(schedule["timesteps"]),
            sigmas=tuple(schedule["sigmas"]),
            prediction=schedule["prediction"],
            train_steps=schedule["train_steps"],
            alphas=tuple((alpha, following) for alpha, following in schedule["alphas"]),
            all_alphas=tuple(schedule["all_alphas"]),
            clip=schedule["clip"],
        ),
        sampler=row["sampler"],
        eta=row["eta"],
        window=(start, stop),
        shared_noise=row["shared_noise"],
        precision=Precision(
            autocast=precision["autocast"],
            tf32_matmul=precision["tf32_matmul"],
            tf32_convolution=precision["tf32_convolution"],
            cpu_matmul=precision["cpu_matmul"],
            threads=precision["threads"],
        ),
        exact=row["exact"],
    )
