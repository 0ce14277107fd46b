"""Time how long each side takes to train google/ddpm-cifar10-32 to a reward, on seeds that it has not seen.

Each run has one CPU thread. This is long, so `make bench` leaves it out: run `python -m benchmarks.reward`.
"""

import argparse
import contextlib
import dataclasses
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

import rollout
from benchmarks import recipes
from benchmarks.recipes import Reward, Sampling, Trainer
from rollout.cli import demo

SIDES = {"grpo": "A flow_grpo-style loop", "plain": "Our recipe in diffusers", "engine": "Our recipe on an `Engine`"}
SEEDS, UNSEEN = (1, 2, 3), -1
SEARCH_SEED, SEARCH_UNSEEN = 101, -2
RATES = (1e-3, 3e-3, 1e-2)  # those that --search tries on each side
EVALUATED = 24  # pictures
SPACING = 1.3  # a run is evaluated each time that its clock has grown by this factor
TARGET = 2.0


def cars() -> Reward:
    """Return the tutorial's reward: the log of the probability that ResNet-50 gives to its classes of cars."""
    classifier = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    classes = [436, 468, 511, 609, 627, 656, 661, 751, 817]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

    @torch.no_grad()
    def reward(pictures: Tensor) -> Tensor:
        pixels = ((pictures / 255 - mean) / std).permute(0, 3, 1, 2)
        pixels = torch.nn.functional.interpolate(pixels, 224, mode="bicubic", antialias=True)
        return classifier(pixels).logits.log_softmax(1)[:, classes].logsumexp(1)

    return reward


@dataclasses.dataclass(frozen=True)
class Task:
    """A reward to reach. Times are seconds of training."""

    make_reward: Callable[[], Reward]
    threshold: float
    sampling: Sampling
    recipe: recipes.Recipe
    first_evaluation: float
    cap: float
    grpo_rate: float
    recipe_rate: float


TASKS = {
    "cars": Task(
        cars,
        threshold=-5.5,
        sampling=Sampling(group=16, steps=8, window=(2, 4)),
        recipe=recipes.guided_branches,
        first_evaluation=20,
        cap=300,
        grpo_rate=1e-2,
        recipe_rate=1e-2,
    ),
    "red": Task(
        lambda: demo.reward,
        threshold=0.9,
        sampling=Sampling(demo.GROUP, demo.STEPS, demo.WINDOW),
        recipe=recipes.best_so_far,
        first_evaluation=8,
        cap=120,
        grpo_rate=3e-3,
        recipe_rate=3e-3,
    ),
}


class Run(NamedTuple):
    task: str
    side: str
    rate: float
    seed: int
    cap: float


class Evaluation(NamedTuple):
    seconds: float
    iterations: int
    reward: float
    variety: float  # a pixel's standard deviation across the pictures, out of 255


@dataclasses.dataclass(frozen=True)
class Result:
    run: Run
    curve: list[Evaluation]

    @property
    def reached(self) -> bool:
        return self.curve[-1].reward >= TASKS[self.run.task].threshold

    @property
    def seconds(self) -> float:
        """The time to the threshold, interpolated between evaluations. For a run that was capped, it is too low."""
        if not self.reached or len(self.curve) == 1:
            return self.curve[-1].seconds
        before, after = self.curve[-2:]
        share = (TASKS[self.run.task].threshold - before.reward) / (after.reward - before.reward)
        return before.seconds + share * (after.seconds - before.seconds)

    def __str__(self) -> str:
        run, last = self.run, self.curve[-1]
        outcome = f"{'reached in' if self.reached else 'CAPPED at'} {self.seconds:.0f} s"
        curve = ", ".join(f"{one.reward:.3f} at {one.seconds:.0f} s ({one.iterations})" for one in self.curve)
        name = f"{run.task}, {run.side}, rate {run.rate:g}, seed {run.seed}"
        return f"{name}: {outcome}, variety {last.variety:.0f}; {curve}"


@contextlib.contextmanager
def training(run: Run, trainer: Trainer, reward: Reward) -> Iterator[Iterator[None]]:
    """Give a side's iterations. Each `next` takes one."""
    task, seeds = TASKS[run.task], itertools.count(1_000_000 * run.seed)
    if run.side == "grpo":
        yield recipes.flow_grpo(trainer, reward, task.sampling, seeds)
    elif run.side == "plain":
        yield task.recipe(trainer, recipes.Plain(trainer, task.sampling), reward, task.sampling, seeds)
    else:
        with rollout.Engine(recipes.MODEL, like=trainer.model, device="cpu") as engine:
            sampler = recipes.OnEngine(trainer, task.sampling, engine)
            yield task.recipe(trainer, sampler, reward, task.sampling, seeds)


def measure(run: Run, unseen: int, clock: Callable[[], float]) -> Result:
    """Train until an evaluation reaches the threshold, or until the cap. Loading and evaluating are off the clock."""
    torch.set_num_threads(1)
    task = TASKS[run.task]
    reward, trainer = task.make_reward(), Trainer(run.rate, run.seed)
    result, spent, due = Result(run, []), 0.0, task.first_evaluation
    with training(run, trainer, reward) as iterations:
        for count in itertools.count(1):
            start = clock()
            next(iterations)
            spent += clock() - start
            if spent < min(due, run.cap):
                continue
            pictures = recipes.pictures(trainer.sample(unseen, EVALUATED, task.sampling.steps))
            variety = pictures.float().std(0).mean().item()
            result.curve.append(Evaluation(spent, count, reward(pictures).mean().item(), variety))
            if result.reached or spent >= run.cap:
                break
            due = spent * SPACING
    return result


def ratio(slower: Sequence[Result], faster: Sequence[Result]) -> tuple[float, str]:
    """Return the ratio of two sides' median times, and the text for it, which is a bound if a median was capped."""
    above, below = (
        sorted(side, key=lambda one: (not one.reached, one.seconds))[len(side) // 2] for side in (slower, faster)
    )
    value = above.seconds / below.seconds
    if above.reached:
        return value, f"{value:.2f}" if below.reached else f"less than {value:.2f}"
    return value, f"more than {value:.2f}" if below.reached else "unknown"


def report(name: str, results: Sequence[Result]) -> None:
    """Print one task's table, and how the gain divides between the method and the engine."""
    sides: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda one: (list(SIDES).index(one.run.side), one.run.seed)):
        sides.setdefault(result.run.side, []).append(result)
    print(f"\n{name}, to a reward of {TASKS[name].threshold}\n")
    print(f"| side | seconds, by seed | iterations | seconds an iteration | variety |\n{'|---' * 5}|")
    paces = {}
    for side, runs in sides.items():
        ends = [one.curve[-1] for one in runs]
        paces[side] = statistics.median(end.seconds / end.iterations for end in ends)
        seconds = ", ".join(f"{'' if one.reached else 'over '}{one.seconds:.0f}" for one in runs)
        iterations = ", ".join(str(end.iterations) for end in ends)
        variety = ", ".join(f"{end.variety:.0f}" for end in ends)
        print(f"| {SIDES[side]} | {seconds} | {iterations} | {paces[side]:.2f} | {variety} |")
    if len(sides) < len(SIDES):
        return
    whole, text = ratio(sides["grpo"], sides["engine"])
    met = whole >= TARGET and 2 * sum(one.reached for one in sides["engine"]) > len(sides["engine"])
    print(f"\nSpeed-up of the medians: {text}. Target {TARGET:g}: {'met' if met else 'not met'}.")
    print(f"The method's part: {ratio(sides['grpo'], sides['plain'])[1]}.")
    print(f"The engine's part: {ratio(sides['plain'], sides['engine'])[1]},", end=" ")
    print(f"or {paces['plain'] / paces['engine']:.2f} by the time of an iteration, which has less luck in it.")


def planned(arguments: argparse.Namespace) -> Iterator[Run]:
    """Yield the runs. The sides take turns, so that each meets the same load on the machine."""
    for name in arguments.tasks:
        task = TASKS[name]
        cap = arguments.cap or task.cap
        if arguments.search is None:
            for seed, side in itertools.product(SEEDS, arguments.sides or SIDES):
                yield Run(name, side, task.grpo_rate if side == "grpo" else task.recipe_rate, seed, cap)
        else:  # the recipe has one rate, with or without an engine
            for rate, side in itertools.product(arguments.search or RATES, arguments.sides or ("grpo", "plain")):
                yield Run(name, side, rate, SEARCH_SEED, cap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sides", nargs="+", choices=SIDES)
    parser.add_argument(
        "--search", nargs="*", type=float, metavar="RATE", help="try learning rates, on other seeds and by CPU time"
    )
    parser.add_argument("--cap", type=float, help="the most seconds that a run may train, in place of its task's")
    parser.add_argument("--processes", type=int, default=2, help="how many runs go side by side")
    arguments = parser.parse_args()
    searching = arguments.search is not None
    unseen, clock = (SEARCH_UNSEEN, time.process_time) if searching else (UNSEEN, time.perf_counter)
    results = []
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        for future in as_completed([pool.submit(measure, run, unseen, clock) for run in planned(arguments)]):
            results.append(future.result())
            print(results[-1], flush=True)
    if not searching:
        for name in arguments.tasks:
            report(name, [result for result in results if result.run.task == name])


if __name__ == "__main__":
    main()
