# /// script
# requires-python = "==3.14.*"  # ale-py has no build for 3.15
# dependencies = [
#     "torch>=2.16", "gymnasium>=1.4", "ale-py>=0.12.1", "numpy>=2.6", "tyro>=1.0.17",
#     "tensorboard>=2.22", "pillow>=13.1", "filelock>=4.7",
# ]
# ///
"""Transfer for DQN: Initial progress in transfer for deep reinforcement learning (Du et al. 2016).

DQN (Mnih et al. 2015) fits Q(s, a) to y = r + gamma * max_a' Q_target(s', a'), from random weights.
Here the lower layers start as those of an agent that dqn_atari.py trained on another game, and all
layers are then fine-tuned. Turning the screen can make the games more alike: one quarter turn puts
Pong's paddle at the bottom, as in Breakout, and three put Breakout's on the right, as in Pong.
Either way, the actions RIGHT and LEFT then move the two paddles alike.

    python dqn_atari.py --env-id BreakoutNoFrameskip-v4 --preset quick --run-dir runs/source
    python transfer_atari.py --env-id PongNoFrameskip-v4 --preset quick --source runs/source
    python transfer_atari.py --evaluate runs/NAME

Read `copy_layers` first; the rest is dqn_atari.py. This follows a talk on the paper, whose text
we lack: its settings are not known, and the turns and copying more than the convolutions are ours.

A step is one decision in one environment: 4 emulator frames. The defaults are the DQN paper's, in
the units of its authors' code. Departures: Adam, with its own step size, replaces their RMSProp; 8
games are played side by side, each for at most 108,000 frames; frames turn grey before the max over
two; a game's first frame fills the stack; no-ops start a game, not each life; greedy ties go to the
first action; the last agent is kept, not the best. The quick preset is another recipe: see QUICK.
"""

import copy
import difflib
import itertools
import math
import multiprocessing
import os
import shlex
import signal
import sys
import threading
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import ale_py
import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from PIL import Image
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.utils.tensorboard import SummaryWriter

ALGORITHM = "transfer"
CHECKPOINT_FORMAT = 1
FRAME_SHAPES = {"nature": (84, 84), "small": (42, 42)}
STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
DIVERGED = "the loss is no longer finite, so nothing more was saved; try a lower --learning-rate"


@dataclass(frozen=True)
class Args:
    env_id: str = "BreakoutNoFrameskip-v4"
    """any registered id of an Atari game; the id decides whether actions are sticky"""
    source: str | None = None
    """a run folder of dqn_atari.py, whose agent's layers are copied; None copies nothing"""
    layers: Literal["convolutions", "hidden", "all"] = "convolutions"
    """how far up to copy; all includes the outputs of the actions that both games have"""
    quarter_turns: int = 0
    """clockwise turns of the screen in these games, 0 to 3; the source's was upright"""
    seed: int = 1
    """seeds the weights, the games, exploration and sampling"""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """auto is the best one present"""
    run_dir: str | None = None
    """a new or empty folder for the logs and the checkpoint; None makes one under runs/"""
    num_envs: int = 8
    """games played side by side; steps are totals over all of them"""
    total_timesteps: int = 50_000_000
    """steps to train for"""
    learning_starts: int = 50_000
    """steps of random play before the first update"""
    buffer_size: int = 1_000_000
    """steps that the replay holds, at 7 kB each, or 1.8 kB with the small network"""
    batch_size: int = 32
    """transitions in an update"""
    learning_rate: float = 6.25e-5
    """Adam's step size"""
    learning_rate_decay: float = 0.0
    """share of the step size that is gone, linearly, by the last step"""
    gamma: float = 0.99
    """discount per step"""
    n_step: int = 1
    """steps of real reward in a target, before the bootstrap"""
    train_frequency: int = 4
    """steps between updates"""
    target_network_frequency: int = 10_000
    """steps between copies to the target network"""
    start_e: float = 1.0
    """chance of a random action when learning starts"""
    end_e: float = 0.1
    """chance of a random action in the end"""
    exploration_steps: int = 1_000_000
    """steps from start-e to end-e"""
    network: Literal["nature", "small"] = "nature"
    """the paper's, on frames of 84 x 84, or a fifth of its size, on frames of 42 x 42"""
    frame_stack: int = 4
    """steps whose frames make up a state"""
    flicker: float = 0.0
    """chance that a step's frame is blank, which makes a game a test of memory"""
    eval_frequency: int = 250_000
    """steps between checkpoints; an evaluation follows each"""
    eval_episodes: int = 30
    """whole games in an evaluation"""
    eval_max_steps: int = 4_500
    """steps after which an evaluation game is stopped"""
    eval_e: float = 0.05
    """chance of a random action in an evaluation"""


# One recipe for all games, for a laptop's CPU. From Python: Args(env_id=..., **QUICK).
QUICK: dict[str, Any] = dict(
    network="small", device="cpu", total_timesteps=400_000, learning_starts=5_000,
    buffer_size=80_000, batch_size=64, train_frequency=8, target_network_frequency=500,
    n_step=5, learning_rate=1e-3, learning_rate_decay=1.0, end_e=0.005, exploration_steps=25_000,
    eval_frequency=200_000, eval_episodes=10, eval_e=0.005,
)  # fmt: skip


class Motion(nn.Module):
    """Shows what changed between frames, magnified, and the newest frame: a ball is few pixels."""

    weight: Tensor

    def __init__(self, frame_stack: int) -> None:
        super().__init__()
        frames = torch.eye(frame_stack)
        # The gains, found by trial, bring a moving ball and a still paddle to about 1.
        self.register_buffer("weight", torch.cat([16 * frames.diff(dim=0), 4 * frames[-1:]]))

    def forward(self, pixels: Tensor) -> Tensor:
        return F.conv2d(pixels, self.weight[:, :, None, None])


def convolutions(args: Args) -> nn.Sequential:
    if args.network == "nature":
        return nn.Sequential(
            nn.Conv2d(args.frame_stack, 32, 8, stride=4), nn.ReLU(inplace=True),  # (32, 20, 20)
            nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(inplace=True),  # (64, 9, 9)
            nn.Conv2d(64, 64, 3), nn.ReLU(inplace=True),  # (64, 7, 7)
        )  # fmt: skip
    return nn.Sequential(
        Motion(args.frame_stack),
        nn.Conv2d(args.frame_stack, 16, 6, stride=3), nn.ReLU(inplace=True),  # (16, 13, 13)
        nn.Conv2d(16, 32, 3, stride=2), nn.ReLU(inplace=True),  # (32, 6, 6)
    )  # fmt: skip


def dense(args: Args, outputs: int) -> nn.Sequential:
    if args.network == "nature":
        return nn.Sequential(nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, outputs))
    last = nn.Linear(256, outputs)
    for weights in last.parameters():
        weights.data *= 0.1  # so that the first rewards outweigh the initial noise
    return nn.Sequential(nn.Linear(32 * 6 * 6, 256), nn.LayerNorm(256), nn.ReLU(), last)


class QNetwork(nn.Module):
    """Maps states, uint8 (batch, height, width, frame_stack), to values, (batch, actions)."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.convolutions = convolutions(args)
        self.head = dense(args, num_actions)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, states: Tensor) -> Tensor:
        # Neither permute copies: channels stay last in memory, where convolutions are fastest.
        pixels = states.float().div_(255).permute(0, 3, 1, 2)
        features = self.convolutions(pixels).permute(0, 2, 3, 1).flatten(1)
        return self.head(features)


def copy_layers(source: dict[str, Any], network: QNetwork, args: Args) -> None:
    """Overwrites the network's lower layers with those in a checkpoint of dqn_atari.py."""
    old_names, names = action_names(source["args"]["env_id"]), action_names(args.env_id)
    old = QNetwork(args, len(old_names))
    old.load_state_dict(source["online"])
    network.convolutions.load_state_dict(old.convolutions.state_dict())
    if args.layers in ("hidden", "all"):
        network.head[:-1].load_state_dict(old.head[:-1].state_dict())
    if args.layers == "all":
        outputs = zip(network.head[-1].parameters(), old.head[-1].parameters(), strict=True)
        for (weights, old_weights), name in itertools.product(outputs, {*names} & {*old_names}):
            weights.data[names.index(name)] = old_weights.data[old_names.index(name)]


def action_names(env_id: str) -> list[str]:
    with AtariGame(Args(env_id=env_id)) as game:
        joystick = game.joystick
    return [action.name for action in joystick]


class Batch(NamedTuple):
    states: Tensor
    actions: Tensor
    rewards: Tensor  # r_1 + gamma * r_2 + ..., over n steps or up to the end of a life or game
    next_states: Tensor  # where that sum stopped
    discounts: Tensor  # gamma ** (steps summed), or 0 after a terminal step


def td_loss(online: QNetwork, target: QNetwork, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns the Huber loss of y - Q(s, a), and the mean Q(s, a) for the logs."""
    with torch.no_grad():
        next_values = target(batch.next_states).amax(dim=1)  # max_a' Q_target(s', a')
        targets = batch.rewards + batch.discounts * next_values  # y
    values = online(batch.states).gather(1, batch.actions[:, None]).squeeze(1)  # Q(s, a)
    return F.huber_loss(values, targets), values.detach().mean()


def update(online: QNetwork, target: QNetwork, optimizer: Optimizer, batch: Batch) -> Tensor:
    """One gradient step. Returns (loss, mean Q) on the device: reading them would stall a GPU."""
    loss, q_value = td_loss(online, target, batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return torch.stack([loss.detach(), q_value])


@torch.inference_mode()
def act(
    network: QNetwork, states: np.ndarray, epsilon: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns an epsilon-greedy action and max_a Q(s, a) for each state."""
    device = next(network.parameters()).device
    q_values = network(torch.as_tensor(states, device=device)).cpu().numpy()
    random_actions = rng.integers(q_values.shape[1], size=len(states))
    explores = rng.random(len(states)) < epsilon
    return np.where(explores, random_actions, q_values.argmax(axis=1)), q_values.max(axis=1)


def epsilon_at(step: int, args: Args) -> float:
    if step < args.learning_starts:
        return 1.0
    progress = min(1.0, (step - args.learning_starts) / args.exploration_steps)
    return args.start_e + progress * (args.end_e - args.start_e)


def learning_rate_at(step: int, args: Args) -> float:
    return args.learning_rate * (1 - args.learning_rate_decay * step / args.total_timesteps)


def as_batch(parts: Sequence[Any], device: torch.device) -> Batch:
    # CUDA copies these without waiting for the update under way. MPS could find them freed.
    moved = (torch.as_tensor(x).to(device, non_blocking=device.type == "cuda") for x in parts)
    return Batch(*(x.contiguous() for x in moved))  # reorders the bytes: much faster on a GPU


class ReplayBuffer:
    """A ring of single frames with a column per environment. States are rebuilt on sampling.

    Row t holds a frame, the action, reward and terminal flag that led to it, and its age: the
    steps since its game began. So a transition starts at t unless row t + 1 has age 0, and a game
    stopped by a time limit keeps its last frame to bootstrap from. t counts rows ever added.
    """

    def __init__(self, args: Args) -> None:
        self.frame_stack, self.n_step, self.gamma = args.frame_stack, args.n_step, args.gamma
        self.rows, self.columns = shape = args.buffer_size // args.num_envs, args.num_envs
        self.frames = np.zeros((*shape, *FRAME_SHAPES[args.network]), np.uint8)
        self.actions = np.zeros(shape, np.uint8)
        self.rewards = np.zeros(shape, np.float32)
        self.terminals = np.zeros(shape, bool)
        self.ages = np.zeros(shape, np.int32)
        self.added = 0

    def add(self, frames: Any, actions: Any, rewards: Any, terminals: Any, ages: Any) -> None:
        row = self.added % self.rows
        self.frames[row], self.actions[row], self.rewards[row] = frames, actions, rewards
        self.terminals[row], self.ages[row] = terminals, ages
        self.added += 1

    def sample(self, size: int, rng: np.random.Generator, device: torch.device) -> Batch:
        # A start needs its stack behind it, not yet overwritten, and n rows ahead of it.
        oldest = 0 if self.added <= self.rows else self.added - self.rows + self.frame_stack - 1
        t, env = np.zeros((2, size), int)
        redraw = np.ones(size, bool)
        while count := redraw.sum():
            t[redraw] = rng.integers(oldest, self.added - self.n_step, count)
            env[redraw] = rng.integers(self.columns, size=count)
            redraw = self.ages[(t + 1) % self.rows, env] == 0  # a game's last frame starts nothing
        return as_batch(self.transitions(t, env), device)

    def transitions(self, t: np.ndarray, env: np.ndarray) -> tuple[Any, ...]:
        ahead = (t[:, None] + np.arange(1, self.n_step + 1)) % self.rows, env[:, None]  # (size, n)
        # A step is summed until a new game begins, or the step before it was terminal.
        stops = self.ages[ahead] == 0
        stops[:, 1:] |= self.terminals[ahead][:, :-1]
        summed = ~np.logical_or.accumulate(stops, axis=1)
        steps = summed.sum(axis=1)
        rewards = (self.rewards[ahead] * summed * self.gamma ** np.arange(self.n_step)).sum(axis=1)
        discounts = self.gamma**steps * ~self.terminals[(t + steps) % self.rows, env]
        return (
            self.states(t, env),
            self.actions[(t + 1) % self.rows, env].astype(np.int64),
            rewards.astype(np.float32),
            self.states(t + steps, env),
            discounts.astype(np.float32),
        )

    def states(self, t: np.ndarray, env: np.ndarray) -> np.ndarray:
        ages = self.ages[t % self.rows, env, None]
        back = np.minimum(np.arange(self.frame_stack)[::-1], ages)  # a game's first frame pads
        frames = self.frames[(t[..., None] - back) % self.rows, env[..., None]]
        return np.moveaxis(frames, -3, -1)  # (..., height, width, frame_stack), without a copy

    def state_dict(self) -> dict[str, Any]:
        """Shares the ring's memory. Arrays go in pieces, so that loading can free them in turn."""
        state: dict[str, Any] = {"added": self.added}
        for name in "frames", "actions", "rewards", "terminals", "ages":
            filled = getattr(self, name)[: self.added]
            pieces = np.array_split(filled, min(len(filled), 256))
            state[name] = [torch.from_numpy(piece) for piece in pieces]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state.pop("added")
        for name, pieces in state.items():
            filled = getattr(self, name)[: self.added]
            for place in np.array_split(filled, len(pieces)):
                place[:] = pieces.pop(0).numpy()


class AtariGame(gym.Wrapper):
    """Whole games with raw rewards, seen as in the DQN paper. Lost lives are told in `info`."""

    def __init__(self, args: Args) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        super().__init__(gym.make(args.env_id, obs_type="grayscale", disable_env_checker=True))
        # We drive the emulator frame by frame, so the id's own frame skip never applies.
        self.ale = cast(ale_py.AtariEnv, self.unwrapped).ale
        self.joystick = self.ale.getMinimalActionSet()
        self.flicker, self.shape = args.flicker, FRAME_SHAPES[args.network]
        self.frame_stack, self.quarter_turns = args.frame_stack, args.quarter_turns
        self.observation_space = Box(0, 255, (*self.shape, args.frame_stack), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.env.reset(seed=seed)
        noops = self.np_random.integers(1, 31)
        self.score = sum(self.ale.act(ale_py.Action.NOOP) for _ in range(noops))
        self.age = 0
        first_frame = self.shrink(self.ale.getScreenGrayscale())
        self.stack = deque([first_frame] * self.frame_stack, maxlen=self.frame_stack)
        return np.stack(self.stack, axis=-1), {"score": self.score, "age": 0, "life_lost": False}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        lives = self.ale.lives()
        reward = sum(self.ale.act(self.joystick[action]) for _ in range(3))
        third_screen = self.ale.getScreenGrayscale()
        reward += self.ale.act(self.joystick[action])
        # Many games draw a sprite only on every other frame.
        self.stack.append(self.shrink(np.maximum(third_screen, self.ale.getScreenGrayscale())))
        self.score += reward
        self.age += 1
        info = {"score": self.score, "age": self.age, "life_lost": self.ale.lives() < lives}
        terminated, truncated = self.ale.game_over(with_truncation=False), self.ale.game_truncated()
        return np.stack(self.stack, axis=-1), reward, terminated, truncated, info

    def shrink(self, screen: np.ndarray) -> np.ndarray:
        if self.np_random.random() < self.flicker:
            return np.zeros(self.shape, np.uint8)
        frame = np.asarray(Image.fromarray(screen).resize(self.shape, Image.Resampling.BILINEAR))
        return np.rot90(frame, -self.quarter_turns)


def make_worker_game(args: Args) -> AtariGame:
    """For a worker process, which must outlive a Ctrl-C until the trainer has saved."""
    if multiprocessing.current_process().daemon:  # the trainer also builds one, to see its spaces
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    return AtariGame(args)


@contextmanager
def open_envs(args: Args) -> Iterator[VectorEnv]:
    """A CPU is kept busy by the updates. Beside a GPU it is free to emulate during them."""
    if pick_device(args).type == "cpu":
        yield SyncVectorEnv([partial(AtariGame, args)] * args.num_envs)
        return
    envs = AsyncVectorEnv([partial(make_worker_game, args)] * args.num_envs)
    try:
        yield envs
    finally:  # `close` would wait for ever if one worker had died, as the others ignore SIGTERM
        for worker in envs.processes:
            worker.kill()
        envs.closed = True


def evaluate(
    network: QNetwork, args: Args, gif: Path | None = None, stop: Sequence[int] = ()
) -> dict[str, float]:
    """Plays whole games, unless a signal lands in `stop`. Compares Q with the return it got."""
    rng = np.random.default_rng([args.seed, 0, 1])  # a stream apart from those of training
    scores: list[float] = []
    pictures: list[Image.Image] = []
    predictions, returns = [], []
    with AtariGame(args) as game:
        for _ in range(args.eval_episodes):
            state, info = game.reset(seed=int(rng.integers(2**63)))
            history, terminated, truncated = [], False, False
            while not (terminated or truncated or info["age"] == args.eval_max_steps):
                if stop:
                    return {}
                (action,), (value,) = act(network, state[None], args.eval_e, rng)
                state, reward, terminated, truncated, info = game.step(action)
                history.append((value, np.clip(reward, -1, 1), terminated or info["life_lost"]))
                if gif and not scores and len(pictures) < 900:  # the first game's first minute
                    pictures.append(Image.fromarray(game.ale.getScreenRGB()))
            scores.append(info["score"])
            # The return as Q was taught it: clipped, cut at a lost life, bootstrapped at a limit.
            _, (discounted_return,) = act(network, state[None], 0.0, rng)
            for value, reward, terminal in reversed(history):
                discounted_return = reward + (0.0 if terminal else args.gamma * discounted_return)
                predictions.append(value)
                returns.append(discounted_return)
    print(
        f"evaluation: score {np.mean(scores):.1f} +- {np.std(scores):.1f} in {len(scores)} games"
        f" | predicted value {np.mean(predictions):.2f}, discounted return {np.mean(returns):.2f}",
        flush=True,
    )
    if gif:
        pictures[0].save(gif, save_all=True, append_images=pictures[1:], duration=70, loop=0)
    series = dict(episodic_return=scores, predicted_value=predictions, discounted_return=returns)
    return {name: float(np.mean(values)) for name, values in series.items()}


class RunError(Exception):
    """A mistake or a mishap that one line explains. Any other exception is a bug."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(args: Args) -> None:
    games = [name for name, spec in gym.registry.items() if "ale_py" in str(spec.entry_point)]
    if args.env_id not in games:
        nearest = difflib.get_close_matches(args.env_id, games, n=1, cutoff=0.0)[0]
        raise RunError(f"--env-id: {args.env_id!r} is not an Atari id; the nearest is {nearest}")
    fractions = "gamma", "start_e", "end_e", "eval_e", "flicker", "learning_rate_decay"
    require(isinstance(args.source, str | None), "--source must be a Python str")
    ranges: dict[str, tuple[float, float]] = {
        **dict.fromkeys(fractions, (0, 1)),
        "seed": (0, 2**32 - 1),
        "quarter_turns": (0, 3),
        "batch_size": (1, 10_000),
        "learning_rate": (1e-12, 1),
        # The replay must hold a whole transition of each environment before the first update.
        "learning_starts": (args.num_envs * (args.n_step + 1), math.inf),
        "buffer_size": (args.num_envs * (args.frame_stack + args.n_step + 2), math.inf),
    }
    for name, value in asdict(args).items():
        kind = type(getattr(Args, name))
        if kind in (int, float):  # exactly: 1e6 is no count, and numpy's numbers would not load
            require(type(value) in (int, kind), f"{as_flag(name)} must be a Python {kind.__name__}")
            low, high = ranges.get(name, (1, math.inf))  # the rest are counts
            limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            require(low <= value <= high, f"{as_flag(name)} must be {limits}, not {value}")


def check_memory(args: Args) -> None:
    """The system hands out memory as it is first used, so too large a replay would fail late."""
    if sys.platform != "win32":
        have = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
        need = args.buffer_size * math.prod(FRAME_SHAPES[args.network]) / 1e9 + 1  # 1 for the rest
        require(need < have, f"--buffer-size: the run needs {need:.1f} GB of {have:.1f} GB present")


def pick_device(args: Args) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    name = next(filter(present.get, present)) if args.device == "auto" else args.device
    require(present.get(name), f"--device: this machine has no {name}")
    return torch.device(name)


class Graphed:
    """Calls `update`. On CUDA it records its GPU work once, as a graph, and then repeats that.

    A repeat runs no Python, which is the gain. It uses the very tensors that were recorded, so
    batches must keep their shape, and networks must be changed in place.
    """

    def __init__(self, update: Callable[[Batch], Any], optimizer: Optimizer) -> None:
        self.update, self.optimizer = update, optimizer
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> Any:
        if self.graph:
            self.learning_rate.fill_(self.optimizer.param_groups[0]["lr"])
            for place, part in zip(self.batch, batch, strict=True):
                place.copy_(part)
            self.graph.replay()
            return self.result.clone()  # the next repeat overwrites it
        result = self.update(batch)  # makes Adam's state; a recorded one would zero it each time
        if batch.states.is_cuda:
            self.record(batch)
        return result

    def record(self, batch: Batch) -> None:
        self.graph, self.batch = torch.cuda.CUDAGraph(), batch
        self.learning_rate = torch.zeros((), device="cuda")  # a float would be recorded for good
        settings = self.optimizer.param_groups[0]
        self.optimizer.param_groups[0] = settings | dict(lr=self.learning_rate, capturable=True)
        with torch.cuda.graph(self.graph):  # notes the work, and does none
            self.result = self.update(batch)
        self.optimizer.param_groups[0] = settings


def describe(args: Args, device: torch.device) -> str:
    sticky = gym.spec(args.env_id).kwargs["repeat_action_probability"]
    return (
        f"{ALGORITHM} on {args.env_id}, seed {args.seed}, {args.network} network, {device}\n"
        f"4 frames a step, 1-30 no-op starts, sticky actions {sticky}, flicker {args.flicker};"
        f" evaluation uses epsilon {args.eval_e} and at most {args.eval_max_steps:,} steps a game"
    )


def report(
    writer: SummaryWriter, args: Args, step: int, speed: float, scores: deque, losses: list[Tensor]
) -> None:
    epsilon = epsilon_at(step, args)
    writer.add_scalar("charts/epsilon", epsilon, step)
    writer.add_scalar("charts/SPS", speed, step)
    if losses:
        loss, q_value = torch.stack(losses).mean(dim=0).tolist()
        require(math.isfinite(loss), DIVERGED)
        writer.add_scalar("losses/td_loss", loss, step)
        writer.add_scalar("losses/q_values", q_value, step)
    time_left = timedelta(seconds=round((args.total_timesteps - step) / max(speed, 1.0)))
    print(
        f"{step / args.total_timesteps:6.1%} | step {step:,} | {speed:,.0f} steps/s"
        f" | {time_left} left | epsilon {epsilon:.3f}"
        + (f" | score {np.mean(scores):.1f} (last {len(scores)})" if scores else ""),
        flush=True,
    )


def save_checkpoint(
    run_dir: Path, args: Args, step: int, learning_starts: int, parts: dict[str, Any]
) -> None:
    require(all(weights.isfinite().all() for weights in parts["online"].parameters()), DIVERGED)
    checkpoint = {name: part.state_dict() for name, part in parts.items()}
    if step == args.total_timesteps:
        del checkpoint["replay"]
    checkpoint |= dict(algorithm=ALGORITHM, format=CHECKPOINT_FORMAT, step=step)
    checkpoint |= dict(args=asdict(args) | {"run_dir": None}, learning_starts=learning_starts)
    unfinished = run_dir / "checkpoint.part"
    try:
        with open(unfinished, "wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
        unfinished.unlink(missing_ok=True)
        raise RunError(f"cannot save in {run_dir}; is the disk full?") from error
    unfinished.replace(run_dir / "checkpoint.pt")  # atomic: a kill leaves the older one whole


def load_checkpoint(run_dir: str | Path, flag: str, wanted: str = ALGORITHM) -> dict[str, Any]:
    path = Path(run_dir, "checkpoint.pt")
    require(os.path.isfile(path), f"{flag}: {run_dir} is not a folder with a checkpoint.pt")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            require(archive.testzip() is None, "wrong checksum")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        algorithm, version = checkpoint["algorithm"], checkpoint["format"]
    except Exception as error:  # damage can surface as nearly any type
        raise RunError(f"{flag}: {path} is damaged, unreadable or not a checkpoint") from error
    require(
        (algorithm, version) == (wanted, CHECKPOINT_FORMAT),
        f"{flag}: {path} holds algorithm {algorithm} in format {version};"
        f" this script reads {wanted} in format {CHECKPOINT_FORMAT}",
    )
    return checkpoint


def load_source(run_dir: str, args: Args) -> dict[str, Any]:
    source = load_checkpoint(run_dir, "--source", wanted="dqn")
    for name in "network", "frame_stack":
        theirs = source["args"][name]
        require(getattr(args, name) == theirs, f"--source: its agent has {as_flag(name)} {theirs}")
    return {name: source[name] for name in ("args", "online")}


@contextmanager
def claim_run_dir(args: Args, resuming: bool) -> Iterator[Path]:
    """Yields the run's folder, locked against other runs."""
    flag = "--resume" if resuming else "--run-dir"
    name = f"{args.env_id}_{ALGORITHM}_{args.seed}_{datetime.now():%y%m%d-%H%M%S-%f}"
    run_dir = Path(args.run_dir or Path("runs", name.replace("/", "-")))
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        require(resuming or not any(run_dir.iterdir()), f"{flag}: {run_dir} is not empty")
        lock = filelock.FileLock(run_dir / "lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise RunError(f"{flag}: another process is training in {run_dir}") from error
    except OSError as error:
        raise RunError(f"{flag}: cannot write to {run_dir}: {error.strerror}") from error
    with lock:
        yield run_dir


@contextmanager
def postpone_stop_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C, SIGTERM and a terminal's closing, and lets them act after the block."""
    caught: list[int] = []
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    numbers = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])


def restore(run_dir: Path, parts: dict[str, Any]) -> tuple[int, int]:
    """Loads the parts, and returns the step reached and the step after which updates are made."""
    # `resume` has checked the file. Read without mmap, each piece can be freed once it is copied.
    checkpoint = torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True)
    for name in parts.keys() & checkpoint.keys():
        parts[name].load_state_dict(checkpoint[name])
    step = checkpoint["step"]
    if "replay" in checkpoint:
        return step, checkpoint["learning_starts"]
    return step, step + checkpoint["args"]["learning_starts"]  # a finished run must refill it


def train(args: Args, resuming: bool = False) -> Path:
    """Trains an agent and returns its run folder. To go on with a stored run, call `resume`."""
    check(args)
    check_memory(args)
    source = None if resuming or args.source is None else load_source(args.source, args)
    device = pick_device(args)
    replay = ReplayBuffer(args)
    with ExitStack() as resources:
        stop = resources.enter_context(postpone_stop_signals())
        envs = resources.enter_context(open_envs(args))
        run_dir = resources.enter_context(claim_run_dir(args, resuming))
        torch.manual_seed(args.seed)
        online = QNetwork(args, int(cast(Discrete, envs.single_action_space).n)).to(device)
        if source:
            copy_layers(source, online, args)
        target = copy.deepcopy(online)
        optimizer = Adam(online.parameters(), args.learning_rate, eps=1.5e-4, fused=True)
        parts = dict(online=online, target=target, optimizer=optimizer, replay=replay)
        step, learning_starts = restore(run_dir, parts) if resuming else (0, args.learning_starts)
        learn = Graphed(partial(update, online, target, optimizer), optimizer)  # calls `update`
        writer = resources.enter_context(SummaryWriter(str(run_dir), purge_step=step + 1))
        print(f"{run_dir}: {describe(args, device)}")
        size = f"{replay.frames.nbytes / 1e9:.2f} GB"
        print(f"the replay holds {size}; updates begin after step {learning_starts:,}", flush=True)
        if source:  # for the jumpstart; a Ctrl-C waits for it, as a resumed run could not repeat it
            writer.add_scalar("start/episodic_return", evaluate(online, args)["episodic_return"], 0)

        # Once it has freed a block this large, glibc reuses memory and stops paging in each batch.
        torch.empty(30_000_000, dtype=torch.uint8)  # not before `restore`, which must give it back
        rng = np.random.default_rng([args.seed, step])
        seeds: Any = rng.integers(2**63, size=args.num_envs).tolist()  # one for each game
        states, info = envs.reset(seed=seeds)
        replay.add(states[..., -1], actions=0, rewards=0, terminals=False, ages=0)
        game_over = np.zeros(args.num_envs, bool)
        scores: deque[float] = deque(maxlen=10)
        losses: list[Tensor] = []
        reported_step, reported_time, leaving = step, time.perf_counter(), False

        while not leaving:
            # Act. An environment whose game just ended only resets, which is not a step.
            actions, _ = act(online, states, epsilon_at(step, args), rng)
            if isinstance(envs, AsyncVectorEnv):
                envs.step_async(actions)  # they play while we learn
            before, step = step, min(step + int(sum(~game_over)), args.total_timesteps)

            # Learn and copy, step by step, so that no schedule depends on --num-envs.
            for t in range(before + 1, step + 1):
                if t > learning_starts and t % args.train_frequency == 0:
                    optimizer.param_groups[0]["lr"] = learning_rate_at(t, args)
                    batch = replay.sample(args.batch_size, rng, device)
                    losses.append(learn(batch))
                if t % args.target_network_frequency == 0:
                    target.load_state_dict(online.state_dict())

            # Store. Learning sees clipped rewards and an end at each lost life; the score does not.
            outcome = envs.step_wait() if isinstance(envs, AsyncVectorEnv) else envs.step(actions)
            states, rewards, terminated, truncated, info = outcome
            terminals, game_over = terminated | info["life_lost"], terminated | truncated
            replay.add(states[..., -1], actions, rewards.clip(-1, 1), terminals, info["age"])

            # Report, save and evaluate.
            for score, length in zip(info["score"][game_over], info["age"][game_over], strict=True):
                scores.append(score)
                writer.add_scalar("charts/episodic_return", score, step)
                writer.add_scalar("charts/episodic_length", length, step)
            leaving = bool(stop) or step == args.total_timesteps
            saving = leaving or step // args.eval_frequency > before // args.eval_frequency
            if saving or step >= reported_step + 5_000:
                speed = (step - reported_step) / (time.perf_counter() - reported_time)
                if saving:  # before printing: Ctrl-C may have closed the pipe that we print to
                    save_checkpoint(run_dir, args, step, learning_starts, parts)
                report(writer, args, step, speed, scores, losses)
                if saving:
                    for name, value in evaluate(online, args, stop=stop).items():
                        writer.add_scalar(f"eval/{name}", value, step)
                    leaving = leaving or bool(stop)
                reported_step, reported_time, losses = step, time.perf_counter(), []
        if stop and step < args.total_timesteps:
            print(f"saved at step {step:,}; go on with --resume {shlex.quote(str(run_dir))}")
    return run_dir


def stored_args(checkpoint: dict[str, Any], changes: dict[str, Any], free: set[str]) -> Args:
    """A stored run's settings, with changes to those that its agent does not depend on."""
    stored = checkpoint["args"]
    free = free | {"device", "eval_episodes", "eval_max_steps", "eval_e"}
    for name in sorted(changes.keys() - free):
        require(changes[name] == stored.get(name), f"{as_flag(name)} cannot change in a stored run")
    device = "cpu" if stored["device"] == "cpu" else "auto"  # this machine may lack that GPU
    return Args(**stored | {"device": device} | changes)


def resume(run_dir: str | Path, /, **changes: Any) -> Path:
    """Goes on with a stored run. A larger total_timesteps extends it."""
    checkpoint = load_checkpoint(run_dir, "--resume")
    args = stored_args(checkpoint, changes, free={"total_timesteps", "eval_frequency", "run_dir"})
    require(Path(args.run_dir or run_dir) == Path(run_dir), "--run-dir differs from --resume")
    step = checkpoint["step"]
    require(args.total_timesteps > step, f"--total-timesteps must exceed the {step:,} steps done")
    del checkpoint  # it keeps the file open
    return train(replace(args, run_dir=str(run_dir)), resuming=True)


def evaluate_run(run_dir: str | Path, /, **changes: Any) -> dict[str, float]:
    """Plays with a stored agent, and writes game.gif into its folder."""
    checkpoint = load_checkpoint(run_dir, "--evaluate")
    args = stored_args(checkpoint, changes, free={"seed", "flicker"})
    check(args)
    require(os.access(run_dir, os.W_OK), f"--evaluate: cannot write the GIF to {run_dir}")
    device = pick_device(args)
    with AtariGame(args) as game:
        network = QNetwork(args, len(game.joystick)).to(device)
    network.load_state_dict(checkpoint["online"])
    print(f"{run_dir} at step {checkpoint['step']:,}: {describe(args, device)}", flush=True)
    return evaluate(network, args, gif=Path(run_dir, "game.gif"))


@dataclass(frozen=True)
class Command(Args):
    """Fine-tunes a DQN on another game. A step is one decision in one environment: 4 frames."""

    preset: Literal["paper", "quick"] = "paper"
    """the defaults shown are paper's; quick learns on a laptop's CPU; other flags win over both"""
    resume: str | None = None
    """a run folder to go on training, with its stored settings"""
    evaluate: str | None = None
    """a run folder whose agent plays; writes game.gif there"""


def main() -> None:
    command = tyro.cli(Command)
    # Only flags that were typed may override a preset or a stored run, and tyro does not say which.
    typed = {word.partition("=")[0].replace("_", "-") for word in sys.argv}
    flags = {name: value for name, value in asdict(command).items() if as_flag(name) in typed}
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        modes = [as_flag(name) for name in ("preset", "resume", "evaluate") if name in flags]
        require(len(modes) < 2, f"{' and '.join(modes)} cannot be used together")
        if "resume" in flags:
            resume(str(flags.pop("resume")), **flags)
        elif "evaluate" in flags:
            evaluate_run(str(flags.pop("evaluate")), **flags)
        else:
            preset = QUICK if flags.pop("preset", None) == "quick" else {}
            train(Args(**preset | flags))
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
