# /// script
# requires-python = ">=3.14"
# dependencies = ["torch>=2.16", "numpy>=2.6", "tyro>=1.0.17", "tensorboard>=2.22"]
# ///
"""LSTM-DQN: Language understanding for text-based games (Narasimhan et al. 2015), in Home world.

The agent reads a room's description and a quest, and types a verb and an object (a `thing` in the
code). An LSTM reads the words, and the mean of its outputs is the state s. One head values verbs
and another objects. A command's value is the mean of the two, so 13 outputs serve 40 commands. Both
heads are fitted, as in DQN, to

    y = r + gamma * (max_verb Q_target(s', verb) + max_object Q_target(s', object)) / 2

A quest denies one need and states another. Only the order of its words tells which is which, so a
bag of words cannot know what to do.

    python lstm_dqn_text.py
    python lstm_dqn_text.py --reader words
    python lstm_dqn_text.py --evaluate runs/NAME

Read `Home`, `QNetwork` and `td_loss` first. From `RunError` on is housekeeping. A step is one
command. Departures: the sentences are our own; Adam replaces RMSProp, with a falling step size; the
run, and with it the fall of epsilon, is shorter; 4 games are played side by side; the test comes
once, at the end. The paper's second game, Fantasy world, is left out.
"""

import copy
import math
import os
import random
import re
import signal
import sys
import zipfile
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import pairwise, permutations
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter

ALGORITHM = "lstm_dqn_text"
AGENT_FORMAT = 1


@dataclass(frozen=True)
class Args:
    reader: Literal["lstm", "words", "bigrams"] = "lstm"
    """the last two are the baselines: counts of words, or of pairs of neighbouring words"""
    seed: int = 1
    """seeds the weights, the games, exploration and sampling"""
    run_dir: str | None = None
    """a new or empty folder for the logs and the agent; None makes one under runs/"""
    total_timesteps: int = 30_000
    """steps to train for, rounded up to a multiple of num-envs"""
    num_envs: int = 4
    """games played side by side; an update follows each step of them all"""
    buffer_size: int = 100_000
    """steps that the replay holds"""
    batch_size: int = 64
    """transitions in an update"""
    rewarded_share: float = 0.25
    """share of a batch that is drawn from the steps that finished a quest"""
    hidden_size: int = 100
    """units of a dense layer"""
    learning_rate: float = 3e-3
    """Adam's first step size; it falls linearly to 0"""
    gamma: float = 0.5
    """discount per step"""
    target_network_frequency: int = 1_000
    """steps between copies to the target network"""
    end_e: float = 0.2
    """chance of a random command from the middle of the run on; it starts at 1"""
    eval_episodes: int = 1_000
    """quests in the test"""
    eval_e: float = 0.05
    """chance of a random command in the test"""


LIMITS: dict[str, Any] = dict(
    rewarded_share=(0, 1), end_e=(0, 1), eval_e=(0, 1), num_envs=(1, 1_024), batch_size=(1, 10_000),
    hidden_size=(1, 4_096), buffer_size=(1, 10**8),
)  # fmt: skip
EVALUATION_FLAGS = {"seed", "eval_episodes", "eval_e"}

DESCRIPTIONS = {
    "living room": [
        "A sofa faces the tv in the living room.",
        "Cushions and a remote lie on the carpet.",
        "The big screen glows beside an armchair.",
    ],
    "garden": [
        "A bike leans on the garden fence.",
        "Wet grass and roses grow under the open sky.",
        "Birds sing in the hedge beside a shed.",
    ],
    "kitchen": [
        "An apple lies on the kitchen table.",
        "Pots and pans hang above the stove.",
        "No living cook could wash all these dishes.",
    ],
    "bedroom": [
        "A wide bed fills the bedroom.",
        "Pillows and a blanket wait in the dark.",
        "An alarm clock ticks beside the wardrobe.",
    ],
}
EXITS = {
    "living room": {"east": "garden", "south": "bedroom"},
    "garden": {"west": "living room", "south": "kitchen"},
    "kitchen": {"north": "garden", "west": "bedroom"},
    "bedroom": {"north": "living room", "east": "kitchen"},
}
# The one thing that can be done in each room, and the need that it meets.
DEEDS = {
    "living room": ("watch", "tv"), "garden": ("exercise", "bike"),
    "kitchen": ("eat", "apple"), "bedroom": ("sleep", "bed"),
}  # fmt: skip
NEEDS = {"living room": "bored", "garden": "unfit", "kitchen": "hungry", "bedroom": "sleepy"}
QUEST = "You do not feel {} today, you feel {}."
VERBS = "watch", "exercise", "eat", "sleep", "go"
OBJECTS = "tv", "bike", "apple", "bed", "north", "south", "east", "west"


class Home:
    """Four rooms in a ring. An episode is one quest, of at most 20 steps."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng

    def reset(self) -> str:
        self.room, self.age = self.rng.choice(list(NEEDS)), 0
        decoy, self.goal = self.rng.sample(list(NEEDS), 2)
        self.quest = QUEST.format(NEEDS[decoy], NEEDS[self.goal])
        return self.describe()

    def describe(self) -> str:
        return f"{self.rng.choice(DESCRIPTIONS[self.room])} {self.quest}"

    def step(self, verb: str, thing: str) -> tuple[str, float, bool, bool]:
        """Returns the text, the reward, whether the quest is done, and whether time is up."""
        self.age += 1
        done = (verb, thing) == DEEDS[self.room] and self.room == self.goal
        moves = verb == "go" and thing in EXITS[self.room]
        reward = 1.0 if done else -0.01 if moves or (verb, thing) == DEEDS[self.room] else -0.1
        if moves:
            self.room = EXITS[self.room][thing]
        return self.describe(), reward, done, self.age == 20


def split(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


# Every text that the game can show. A state is stored as its number in this list.
TEXTS = [
    f"{description} {QUEST.format(*needs)}"
    for descriptions in DESCRIPTIONS.values()
    for description in descriptions
    for needs in permutations(NEEDS.values(), 2)
]
STATES = {text: number for number, text in enumerate(TEXTS)}


def tokenize(reader: str) -> tuple[list[str], Tensor]:
    """Returns the vocabulary, and each text as places in it: (texts, tokens), padded with 0."""
    texts = [split(text) for text in TEXTS]
    if reader == "bigrams":
        texts = [[" ".join(pair) for pair in pairwise(words)] for words in texts]
    vocabulary = ["", *sorted({token for tokens in texts for token in tokens})]
    rows = [torch.tensor([vocabulary.index(token) for token in tokens]) for tokens in texts]
    return vocabulary, nn.utils.rnn.pad_sequence(rows, batch_first=True)


class MeanLSTM(nn.Module):
    """Maps tokens, (batch, tokens), to the mean of an LSTM's outputs, (batch, 20)."""

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, 20)
        nn.init.normal_(self.embedding.weight, std=0.1)  # so that what is learned outweighs it
        self.lstm = nn.LSTM(20, 20, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        outputs, _ = self.lstm(self.embedding(tokens))
        is_word = (tokens > 0)[:, :, None]
        return (outputs * is_word).sum(dim=1) / is_word.sum(dim=1)


class QNetwork(nn.Module):
    """Maps states, (batch,), to the values of verbs, (batch, 5), and of objects, (batch, 8)."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.vocabulary, self.tokens = tokenize(args.reader)
        size, width = len(self.vocabulary), args.hidden_size
        if args.reader == "lstm":
            self.reader = nn.Sequential(MeanLSTM(size), nn.Linear(20, width), nn.ReLU())
        else:  # a sum of one row for each token is a dense layer on the tokens' counts
            counts = nn.EmbeddingBag(size, width, mode="sum", padding_idx=0)
            nn.init.normal_(counts.weight, std=0.1)
            self.reader = nn.Sequential(counts, nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.verbs, self.objects = nn.Linear(width, len(VERBS)), nn.Linear(width, len(OBJECTS))

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.reader(self.tokens[states])  # a state's number only looks up its words
        return self.verbs(hidden), self.objects(hidden)


class Transition(NamedTuple):
    state: int
    verb: int
    thing: int
    reward: float
    next_state: int
    done: bool


def td_loss(online: QNetwork, target: QNetwork, batch: list[Transition], gamma: float) -> Tensor:
    states, verbs, things, rewards, next_states, done = map(torch.tensor, zip(*batch, strict=True))
    with torch.no_grad():
        next_verbs, next_things = target(next_states)
        targets = rewards + gamma * ~done * (next_verbs.amax(dim=1) + next_things.amax(dim=1)) / 2
    verb_values, thing_values = online(states)
    rows = torch.arange(len(batch))
    verb_loss = F.huber_loss(verb_values[rows, verbs], targets)
    return verb_loss + F.huber_loss(thing_values[rows, things], targets)


@torch.inference_mode()
def act(
    network: QNetwork, texts: list[str], epsilon: float, rng: random.Random
) -> list[tuple[int, int]]:
    """Returns an epsilon-greedy (verb, object) for each text."""
    verbs, things = network(torch.tensor([STATES[text] for text in texts]))
    return [
        (rng.randrange(len(VERBS)), rng.randrange(len(OBJECTS))) if rng.random() < epsilon else best
        for best in zip(verbs.argmax(dim=1).tolist(), things.argmax(dim=1).tolist(), strict=True)
    ]


def sample(replay: deque, rewarded: deque, args: Args, rng: random.Random) -> list[Transition]:
    """Finished quests are rare at first, so they get extra draws."""
    extra = round(args.rewarded_share * args.batch_size) if rewarded else 0
    return rng.choices(rewarded, k=extra) + rng.choices(replay, k=args.batch_size - extra)


def train(args: Args) -> Path:
    """Trains and tests an agent, and returns its run folder."""
    check(args)
    torch.manual_seed(args.seed)
    rng = random.Random(args.seed)
    online = QNetwork(args)
    target = copy.deepcopy(online)
    optimizer = Adam(online.parameters(), fused=True)
    replay, rewarded = (deque[Transition](maxlen=args.buffer_size) for _ in range(2))
    homes = [Home(rng) for _ in range(args.num_envs)]
    texts, totals = [home.reset() for home in homes], [0.0] * args.num_envs
    series: dict[str, list[float]] = defaultdict(list)
    with open_run(args, online.state_dict()) as (run_dir, writer):
        for before in range(0, args.total_timesteps, args.num_envs):
            progress = before / args.total_timesteps
            epsilon = 1 + min(1, 2 * progress) * (args.end_e - 1)
            for i, (verb, thing) in enumerate(act(online, texts, epsilon, rng)):
                text, reward, done, time_is_up = homes[i].step(VERBS[verb], OBJECTS[thing])
                replay.append(Transition(STATES[texts[i]], verb, thing, reward, STATES[text], done))
                if done:
                    rewarded.append(replay[-1])
                texts[i], totals[i] = text, totals[i] + reward
                if done or time_is_up:
                    series["charts/episodic_return"].append(totals[i])
                    series["charts/quests_done"].append(done)
                    texts[i], totals[i] = homes[i].reset(), 0.0

            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
            optimizer.zero_grad()
            td_loss(online, target, sample(replay, rewarded, args, rng), args.gamma).backward()
            optimizer.step()

            step = min(before + args.num_envs, args.total_timesteps)
            if step // args.target_network_frequency > before // args.target_network_frequency:
                target.load_state_dict(online.state_dict())
            if 20 * step // args.total_timesteps > 20 * before // args.total_timesteps:
                report(writer, args, step, series)
        for name, value in evaluate(online, args).items():
            writer.add_scalar(f"eval/{name}", value, args.total_timesteps)
    return run_dir


def evaluate(network: QNetwork, args: Args) -> dict[str, float]:
    """Plays the same game with fresh random draws, and prints the first three quests."""
    rng = random.Random(args.seed + 2**32)  # a stream that no training seed has
    home, total, quests_done = Home(rng), 0.0, 0
    for episode in range(args.eval_episodes):
        text, done, time_is_up, transcript = home.reset(), False, False, ""
        while not (done or time_is_up):
            ((verb, thing),) = act(network, [text], args.eval_e, rng)
            transcript += f"{text}\n> {VERBS[verb]} {OBJECTS[thing]}\n"
            text, reward, done, time_is_up = home.step(VERBS[verb], OBJECTS[thing])
            total += reward
        quests_done += done
        if episode < 3:
            print(transcript + ("The quest is done.\n" if done else "Time is up.\n"))
    share, mean = quests_done / args.eval_episodes, total / args.eval_episodes
    print(f"evaluation: {share:.1%} of {args.eval_episodes:,} quests done, mean reward {mean:.3f}")
    return dict(quests_done=share, episodic_return=mean)


def load_network(run_dir: str | Path, changes: dict[str, Any]) -> tuple[QNetwork, Args]:
    args, tensors = load_agent(run_dir, changes)
    network = QNetwork(args)
    network.load_state_dict(tensors)
    return network, args


def evaluate_run(run_dir: str | Path, /, **changes: Any) -> dict[str, float]:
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
    """Trains an agent to read and play a small text game. A step is one command."""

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
            train(Args(**flags))
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
