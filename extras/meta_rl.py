# /// script
# requires-python = ">=3.14"
# dependencies = ["torch>=2.16", "numpy>=2.6", "tyro>=1.0.17", "tensorboard>=2.22"]
# ///
"""Learning to reinforcement learn (Wang et al. 2016), also known as RL^2 (Duan et al. 2016).

An LSTM is given what it sees, its last action, the reward for it, whether an episode ended, and a
clock. It meets one random task after another, each for `trials` episodes and with a blank memory,
and is trained for the reward of a whole task. To do well it must explore, and then use what it
found. So with its weights frozen it still learns a new task: in its memory. The training is
advantage actor-critic. In its loss, A_t is held constant but for V_t in the squared term:

    -A_t * log pi(a_t) + value_weight * A_t^2 - entropy_weight * entropy(pi)
    A_t = sum_k (gamma * lambda)^k * (r_{t+k} + gamma * V_{t+k+1} - V_{t+k})

    python meta_rl.py --task independent
    python meta_rl.py --task maze
    python meta_rl.py --evaluate runs/NAME

Read `play`, `actor_critic_loss` and `train` first, then any task. From `RunError` on is
housekeeping. A step is one action in one task.

Departures: batches of tasks and Adam replace Wang's threads and Duan's TRPO. Every task gets Duan's
advantage and Wang's LSTM, behind one dense layer and with its gates set to forget slowly; the
settings are our own. Harlow's objects are random vectors, shown 6 times, and need no fixation. The
maze is a small grid, in which the agent senses its cell and the walls around it, not pixels. Wang's
two-step task, and his bandits with fixed chances, are left out. UCB1 has the textbook bonus: Duan's
tuned one and Gittins indices, which are left out too, are much stronger baselines.
"""

import math
import os
import signal
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter

ALGORITHM = "meta_rl"
AGENT_FORMAT = 1
Policy = Callable[[np.ndarray], np.ndarray]  # maps a step's inputs, (tasks, inputs), to actions


@dataclass(frozen=True)
class Args:
    task: Literal["independent", "correlated", "informative", "harlow", "mdp", "maze"] = (
        "independent"
    )
    """the first three are bandits; RECIPES holds the defaults that differ for each"""
    seed: int = 1
    """seeds the weights, the tasks and the actions"""
    run_dir: str | None = None
    """a new or empty folder for the logs and the agent; None makes one under runs/"""
    total_timesteps: int = 10_000_000
    """steps to train for, rounded up to whole batches"""
    arms: int = 2
    """arms of an independent bandit"""
    trials: int = 100
    """pulls of a bandit, choices between Harlow's objects, or episodes in an MDP or a maze"""
    batch_size: int = 64
    """tasks played side by side for an update"""
    hidden_size: int = 48
    """units of the LSTM"""
    learning_rate: float = 1e-2
    """Adam's first step size; it falls linearly to 0"""
    gamma: float = 0.8
    """discount per step"""
    gae_lambda: float = 0.3
    """0 trusts the learned values, 1 only the rewards"""
    value_weight: float = 0.1
    """weight of the values' squared error"""
    entropy_weight: float = 0.02
    """first weight of the bonus for a random policy; it falls linearly to 0"""
    eval_episodes: int = 2_000
    """new tasks in the test; every score is for a whole task"""


# From Python: Args(task="maze", **RECIPES["maze"]).
RECIPES: dict[str, dict[str, Any]] = dict(
    informative=dict(trials=5, total_timesteps=1_500_000, batch_size=128, entropy_weight=0.5),
    harlow=dict(trials=6, total_timesteps=2_500_000, batch_size=128, gamma=0, entropy_weight=0.07),
    mdp=dict(trials=10, total_timesteps=10_000_000, hidden_size=64, entropy_weight=0.05),
    maze=dict(trials=2, total_timesteps=3_000_000, hidden_size=96, gamma=0.95, gae_lambda=0.7,
              entropy_weight=0.01),
)  # fmt: skip
LIMITS: dict[str, Any] = dict(
    arms=(2, 100), trials=(2, 500), batch_size=(1, 4_096), hidden_size=(1, 1_024),
    gae_lambda=(0, 1), value_weight=(0, 100), entropy_weight=(0, 100), eval_episodes=(1, 10_000),
)  # fmt: skip
EVALUATION_FLAGS = {"seed", "eval_episodes"}


class ActorCritic(nn.Module):
    """Maps inputs, (steps, tasks, inputs), to the logits of the actions, and to values."""

    def __init__(self, tasks: Tasks, args: Args) -> None:
        super().__init__()
        width = args.hidden_size
        inputs = tasks.actions + 3 + tasks.observe().shape[1]  # the 3 are reward, done and clock
        self.encoder = nn.Linear(inputs, width)
        self.lstm = nn.LSTM(width, width)
        self.head = nn.Linear(width, tasks.actions + 1)
        # To count a long bandit's rewards, a unit must forget slowly. These biases of the input and
        # forget gates start the units with memories of up to about `trials` steps.
        spans = torch.empty(width).uniform_(1, args.trials).log()
        self.lstm.get_parameter("bias_ih_l0").data[: 2 * width] = torch.cat([-spans, spans])

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.head(self.lstm(self.encoder(inputs).relu())[0])
        return outputs[..., :-1], outputs[..., -1]


def recurrent_policy(network: ActorCritic, count: int, rng: np.random.Generator) -> Policy:
    """Starts with a blank memory. All that it learns about its tasks is kept there."""
    memory = torch.zeros(2, count, network.lstm.hidden_size).unbind()
    weights = list(network.lstm.parameters())

    @torch.inference_mode()
    def policy(inputs: np.ndarray) -> np.ndarray:
        nonlocal memory
        encoded = network.encoder(torch.from_numpy(inputs)).relu()
        memory = torch.lstm_cell(encoded, memory, *weights)  # for one step, faster than the module
        logits = network.head(memory[0]).numpy()[:, :-1]
        return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)  # a draw from pi

    return policy


class History(NamedTuple):
    """Each part is (steps, tasks, ...)."""

    inputs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    live: np.ndarray  # False once a task is over, while others go on


def play(tasks: Tasks, policy: Policy) -> History:
    last_action, (reward, done) = np.zeros((tasks.count, tasks.actions)), np.zeros((2, tasks.count))
    steps: list[tuple] = []
    while (live := tasks.trial < tasks.trials).any():
        parts = last_action, reward, done, tasks.trial / tasks.trials, tasks.observe()
        inputs = np.column_stack(parts).astype(np.float32)
        action = policy(inputs)
        reward, done = tasks.step(action)
        tasks.trial += done & live
        steps.append((inputs, action, (reward * live).astype(np.float32), live))
        last_action = one_hot(action, tasks.actions)
    return History(*map(np.stack, zip(*steps, strict=True)))


def advantages(rewards: np.ndarray, values: np.ndarray, args: Args) -> np.ndarray:
    """A_t. The end of an episode cuts nothing off: exploring now may pay in the next one."""
    result = rewards - values
    for t in reversed(range(len(rewards) - 1)):
        result[t] += args.gamma * (values[t + 1] + args.gae_lambda * result[t + 1])
    return result


def actor_critic_loss(
    network: ActorCritic, history: History, remaining: float, args: Args
) -> Tensor:
    """`remaining` is the share of the training that is still to come."""
    inputs, actions, _, live = map(torch.from_numpy, history)
    logits, values = network(inputs)
    advantage = torch.from_numpy(
        advantages(history.rewards, (values.detach() * live).numpy(), args)
    )
    value_targets = values.detach() + advantage
    policy = torch.distributions.Categorical(logits=logits, validate_args=False)
    losses = (
        -advantage * policy.log_prob(actions)
        + args.value_weight * (value_targets - values) ** 2
        - args.entropy_weight * remaining * policy.entropy()
    )
    return losses[live].mean()


def train(args: Args) -> Path:
    """Trains and tests an agent, and returns its run folder."""
    check(args)
    require(args.arms == 2 or args.task == "independent", "--arms is for --task independent")
    require(
        args.trials <= 50 or args.task not in ("mdp", "maze"), "--trials must be at most 50 here"
    )
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    network = ActorCritic(TASKS[args.task](1, args, rng), args)
    optimizer = Adam(network.parameters(), fused=True)
    series: dict[str, list[float]] = defaultdict(list)
    with open_run(args, network.state_dict()) as (run_dir, writer):
        step = 0
        while (remaining := 1 - step / args.total_timesteps) > 0:
            tasks = TASKS[args.task](args.batch_size, args, rng)
            history = play(tasks, recurrent_policy(network, tasks.count, rng))
            optimizer.param_groups[0]["lr"] = args.learning_rate * remaining
            optimizer.zero_grad()
            actor_critic_loss(network, history, remaining, args).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()

            before, step = step, min(step + int(history.live.sum()), args.total_timesteps)
            for name, value in tasks.scores(history).items():
                series[f"charts/{name}"].append(value)
            if 20 * step // args.total_timesteps > 20 * before // args.total_timesteps:
                report(writer, args, step, series)
        for name, value in evaluate(network, args)["agent"].items():
            writer.add_scalar(f"eval/{name}", value, step)
    return run_dir


def one_hot(numbers: np.ndarray, size: int) -> np.ndarray:
    return numbers[:, None] == np.arange(size)


class Tasks:
    """Many random tasks of one kind, played side by side. Each lasts for `trials` episodes."""

    actions: int

    def __init__(self, count: int, args: Args, rng: np.random.Generator) -> None:
        self.count, self.trials, self.rng = count, args.trials, rng
        self.each, self.trial = np.arange(count), np.zeros(count, int)
        self.draw(args)

    def draw(self, args: Args) -> None:
        """Draws what the agent has to find out."""
        raise NotImplementedError

    def observe(self) -> np.ndarray:
        return np.zeros((self.count, 0))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any]:
        """Returns the rewards, and where an episode ended. The next one begins at once."""
        raise NotImplementedError

    def scores(self, history: History) -> dict[str, float]:
        return {"episodic_return": float(history.rewards.sum(axis=0).mean())}


class IndependentBandits(Tasks):
    """Each arm pays 1 with a chance of its own. Regret sums what pulls lose to the best arm."""

    def draw(self, args: Args) -> None:
        self.actions, self.chances = args.arms, self.rng.random((self.count, args.arms))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any]:
        return self.rng.random(self.count) < self.chances[self.each, action], np.ones(
            self.count, bool
        )

    def regrets(self, history: History) -> np.ndarray:
        return (self.chances.max(axis=1) - self.chances[self.each, history.actions]).mean(axis=1)

    def scores(self, history: History) -> dict[str, float]:
        return super().scores(history) | {"regret": float(self.regrets(history).sum())}


class CorrelatedBandits(IndependentBandits):
    """Two chances that add up to 1, so a pull of one arm also tells about the other."""

    def draw(self, args: Args) -> None:
        chance = self.rng.random(self.count)
        self.actions, self.chances = 2, np.column_stack([chance, 1 - chance])


class InformativeBandits(Tasks):
    """Ten arms pay 1, but a hidden one pays 5. An eleventh pays 0.1 to 1.0, which names it."""

    actions = 11

    def draw(self, args: Args) -> None:
        self.best, self.tenths = self.rng.integers(10, size=self.count), np.zeros(self.count, int)

    def observe(self) -> np.ndarray:
        return one_hot(self.tenths - 1, 10)  # the last reward again, if it was 0.1, 0.2 ... or 1

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any]:
        self.tenths = np.select([action == 10, action == self.best], [self.best + 1, 50], 10)
        return self.tenths / 10, np.ones(self.count, bool)

    def scores(self, history: History) -> dict[str, float]:
        return super().scores(history) | {"asks_first": float(np.mean(history.actions[0] == 10))}


class Harlow(Tasks):
    """Two new objects change sides at random. Picking one always pays 1, and the other -1."""

    actions = 2

    def draw(self, args: Args) -> None:
        self.objects = self.rng.normal(size=(self.count, 2, 8))  # the first one pays
        self.good_side = self.rng.integers(2, size=self.count)

    def observe(self) -> np.ndarray:
        left, right = self.good_side, 1 - self.good_side  # object 0 is left if good_side is 0
        return np.hstack([self.objects[self.each, left], self.objects[self.each, right]])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any]:
        reward = np.where(action == self.good_side, 1, -1)
        self.good_side = self.rng.integers(2, size=self.count)
        return reward, np.ones(self.count, bool)

    def scores(self, history: History) -> dict[str, float]:
        right = (history.rewards > 0).mean(axis=1)
        shares = dict(right_first=right[0], right_second=right[1], right_later=right[1:].mean())
        return super().scores(history) | shares


class RandomMDPs(Tasks):
    """10 states and 5 actions, with random moves and noisy rewards. An episode has 10 steps."""

    actions = 5

    def draw(self, args: Args) -> None:
        self.means = self.rng.normal(1, 1, (self.count, 10, 5))
        self.moves = self.rng.dirichlet(np.ones(10), (self.count, 10, 5)).cumsum(axis=-1)[..., :-1]
        self.state, self.age = np.zeros((2, self.count), int)

    def observe(self) -> np.ndarray:
        return one_hot(self.state, 10)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any]:
        taken = self.each, self.state, action
        self.age = (self.age + 1) % 10
        next_state = (self.moves[taken] < self.rng.random((self.count, 1))).sum(axis=1)
        self.state = np.where(self.age == 0, 0, next_state)
        return self.rng.normal(self.means[taken]), self.age == 0


class Mazes(Tasks):
    """4 x 4 cells with one way between any two. Every run has the same start and unseen goal."""

    actions = 4
    SIDE, CELLS, LONGEST_RUN = 4, 16, 40
    MOVES = np.array([1, SIDE, -1, -SIDE])  # east, south, west, north

    def draw(self, args: Args) -> None:
        cells = np.arange(self.CELLS)
        east = [(cell, 0) for cell in cells if (cell + 1) % self.SIDE]
        walls = np.array(east + [(cell, 1) for cell in cells[: -self.SIDE]])
        self.doors = np.zeros((self.count, self.CELLS, 4), bool)
        # Kruskal's method: in a random order, open each wall between parts that are not yet joined.
        parts = np.tile(cells, (self.count, 1))
        for wall in self.rng.random((len(walls), self.count)).argsort(axis=0):
            cell, way = walls[wall].T
            beyond = cell + self.MOVES[way]
            here, there = parts[self.each, cell], parts[self.each, beyond]
            self.doors[self.each, cell, way] = self.doors[self.each, beyond, way + 2] = (
                here != there
            )
            parts = np.where(parts == there[:, None], here[:, None], parts)
        self.start, self.goal = self.rng.random((self.CELLS, self.count)).argsort(axis=0)[:2]
        self.cell, self.age = self.start, np.zeros(self.count, int)
        self.lengths = np.zeros(
            (self.count, self.trials + 1)
        )  # the last is for steps after the end

    def observe(self) -> np.ndarray:
        return np.hstack([one_hot(self.cell, self.CELLS), self.doors[self.each, self.cell]])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any]:
        passes = self.doors[self.each, self.cell, action]
        cell, age = self.cell + passes * self.MOVES[action], self.age + 1
        done = (cell == self.goal) | (age == self.LONGEST_RUN)
        self.lengths[self.each, self.trial] += 1
        self.cell, self.age = np.where(done, self.start, cell), np.where(done, 0, age)
        return (cell == self.goal) - 0.04 - 0.001 * ~passes, done

    def scores(self, history: History) -> dict[str, float]:
        first, second = self.lengths.mean(axis=0)[:2]
        return super().scores(history) | dict(first_run=first, second_run=second)


TASKS: dict[str, type[Tasks]] = dict(
    independent=IndependentBandits, correlated=CorrelatedBandits, informative=InformativeBandits,
    harlow=Harlow, mdp=RandomMDPs, maze=Mazes,
)  # fmt: skip


def bandit_policy(rule: str, tasks: Tasks, rng: np.random.Generator) -> Policy:
    """UCB1 or Thompson sampling. Both read only the last action and reward from their inputs."""
    pulls, wins = np.zeros((2, tasks.count, tasks.actions))

    def policy(inputs: np.ndarray) -> np.ndarray:
        pulls[:] += inputs[:, : tasks.actions]
        wins[:] += inputs[:, : tasks.actions] * inputs[:, tasks.actions, None]
        if rule == "Thompson":
            return rng.beta(1 + wins, 1 + pulls - wins).argmax(axis=1)
        if not pulls.all():
            return pulls.argmin(axis=1)  # each arm once
        return (wins / pulls + np.sqrt(2 * np.log(pulls[0].sum()) / pulls)).argmax(axis=1)

    return policy


def contest(network: ActorCritic, args: Args) -> Iterator[tuple[str, Tasks, History]]:
    """The agent, with frozen weights, and each baseline play the same new tasks."""
    bandits = issubclass(TASKS[args.task], IndependentBandits)
    for name in ["agent", "random", *(["UCB1", "Thompson"] if bandits else [])]:
        task_rng, rng = np.random.default_rng([args.seed, 1]).spawn(2)  # apart from training's
        tasks = TASKS[args.task](args.eval_episodes, args, task_rng)
        if name == "agent":
            policy = recurrent_policy(network, tasks.count, rng)
        elif name == "random":
            policy = random_policy(tasks, rng)
        else:
            policy = bandit_policy(name, tasks, rng)
        yield name, tasks, play(tasks, policy)


def random_policy(tasks: Tasks, rng: np.random.Generator) -> Policy:
    return lambda _: rng.integers(tasks.actions, size=tasks.count)


def evaluate(network: ActorCritic, args: Args) -> dict[str, dict[str, float]]:
    print(f"evaluation on {args.eval_episodes:,} new tasks ({args.task}, {args.trials} trials):")
    results = {name: tasks.scores(history) for name, tasks, history in contest(network, args)}
    for name, scores in results.items():
        print(
            f"{name:>9}", *(f"{k.replace('_', ' ')} {v:.3f}" for k, v in scores.items()), sep=" | "
        )
    return results


def load_network(run_dir: str | Path, changes: dict[str, Any]) -> tuple[ActorCritic, Args]:
    args, tensors = load_agent(run_dir, changes)
    network = ActorCritic(TASKS[args.task](1, args, np.random.default_rng()), args)
    network.load_state_dict(tensors)
    return network, args


def evaluate_run(run_dir: str | Path, /, **changes: Any) -> dict[str, dict[str, float]]:
    return evaluate(*load_network(run_dir, changes))


class RunError(Exception):
    """A mistake or a mishap that one line explains. Any other exception is a bug."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(args: Args) -> None:
    ranges = dict(seed=(0, 2**32 - 1), learning_rate=(1e-12, 1), gamma=(0, 1)) | LIMITS
    for name, value in asdict(args).items():
        kind = type(getattr(Args, name))
        if kind in (int, float):  # exactly: 1e6 is no count, and numpy's numbers would not load
            require(type(value) in (int, kind), f"{as_flag(name)} must be a Python {kind.__name__}")
            low, high = ranges.get(name, (1, math.inf))  # the rest are counts
            limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            require(low <= value <= high, f"{as_flag(name)} must be {limits}, not {value}")
        elif get_origin(hint := Args.__annotations__[name]) is Literal:
            require(value in get_args(hint), f"{as_flag(name)} must be one of {get_args(hint)}")


@contextmanager
def open_run(args: Args, tensors: dict[str, Tensor]) -> Iterator[tuple[Path, SummaryWriter]]:
    """Makes the run's folder. However the block ends, it saves `tensors` as they are by then."""
    name = f"{ALGORITHM}_{args.seed}_{datetime.now():%y%m%d-%H%M%S-%f}"
    run_dir = Path(args.run_dir or Path("runs", name))
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        require(not any(run_dir.iterdir()), f"--run-dir: {run_dir} is not empty")
        (run_dir / "agent.pt").touch(exist_ok=False)  # claims the folder
    except OSError as error:
        raise RunError(f"--run-dir: cannot write to {run_dir}: {error.strerror}") from error
    print(f"{run_dir}: {ALGORITHM}, seed {args.seed}, {args.total_timesteps:,} steps", flush=True)
    settings = {k: str(v) if isinstance(v, Path) else v for k, v in asdict(args).items()}
    agent = dict(algorithm=ALGORITHM, format=AGENT_FORMAT, args=settings | {"run_dir": None})
    finished = False
    try:
        with SummaryWriter(str(run_dir)) as writer:
            yield run_dir, writer
        finished = True
    finally:
        torch.save(agent | dict(tensors=tensors, finished=finished), run_dir / "agent.pt")


def load_agent(run_dir: str | Path, changes: dict[str, Any]) -> tuple[Args, dict[str, Tensor]]:
    path = Path(run_dir, "agent.pt")
    require(os.path.isfile(path), f"--evaluate: {run_dir} is not a folder with an agent.pt")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            require(archive.testzip() is None, "wrong checksum")
        agent = torch.load(path, weights_only=True)
        algorithm, version = agent["algorithm"], agent["format"]
    except Exception as error:  # damage can surface as nearly any type
        raise RunError(f"--evaluate: {path} is damaged, unreadable or not an agent") from error
    require(
        (algorithm, version) == (ALGORITHM, AGENT_FORMAT),
        f"--evaluate: {path} holds algorithm {algorithm} in format {version};"
        f" this script reads {ALGORITHM} in format {AGENT_FORMAT}",
    )
    for name in sorted(changes.keys() - EVALUATION_FLAGS):
        require(changes[name] == agent["args"].get(name), f"{as_flag(name)} is fixed by the run")
    args = Args(**agent["args"] | changes)
    check(args)
    print(
        f"{run_dir}: {ALGORITHM}" + ("" if agent["finished"] else ", from a run that was cut short")
    )
    return args, agent["tensors"]


def report(writer: SummaryWriter, args: Args, step: int, series: dict[str, list[float]]) -> None:
    """Logs and prints the mean of each series since the last report, and empties it."""
    line = f"{step / args.total_timesteps:6.1%} | step {step:,}"
    for tag, values in series.items():
        if values:
            writer.add_scalar(tag, mean := np.mean(values), step)
            line += f" | {tag.partition('/')[2].replace('_', ' ')} {mean:.3g}"
            values.clear()
    print(line, flush=True)


@dataclass(frozen=True)
class Command(Args):
    """Trains an LSTM to learn new tasks in its memory. A step is one action in one task."""

    evaluate: str | None = None
    """a run folder whose agent is tested again, with its stored settings"""


def main() -> None:
    command = tyro.cli(Command)
    # Only flags that were typed may override other settings, and tyro does not say which.
    typed = {word.partition("=")[0].replace("_", "-") for word in sys.argv}
    flags = {name: value for name, value in asdict(command).items() if as_flag(name) in typed}
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if "evaluate" in flags:
            evaluate_run(str(flags.pop("evaluate")), **flags)
        else:
            train(Args(**RECIPES.get(command.task, {}) | flags))
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
