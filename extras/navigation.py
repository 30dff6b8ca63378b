# /// script
# requires-python = ">=3.14"
# dependencies = [
#     "torch>=2.16", "numpy>=2.6", "tyro>=1.0.17", "tensorboard>=2.22", "pillow>=13.1",
#     "huggingface_hub>=2.9", "safetensors>=0.8", "miniworld>=2.1", "pyglet>=1.5.31",
# ]
# ///
"""Target-driven visual navigation in indoor scenes (Zhu et al. 2017), learned as Q-values.

The agent gets its view s and a picture g of where it should be. As the target is an input, one
network serves many. A frozen ResNet describes both pictures, siamese layers (the same weights for
both) embed them, and each scene has a head of its own for its layout. Q(s, g, a) is fitted to

    y = 1 if s' is g, else gamma * max_a' Q_target(s', g, a')

So Q is gamma ** (steps left - 1), between 0 and 1. The agent stands on a grid and faces one of four
ways, so every view is rendered once, beforehand. The test has the trained targets, unseen targets
(views that were passed in training, but never asked for) and a random walk.

    python navigation.py
    python navigation.py --targets 50
    python navigation.py --evaluate runs/NAME

Read `QNetwork`, `td_loss` and `train` first. From `RunError` on is housekeeping. A step is one
action. Departures: the paper learns by actor-critic. Here a DQN does, with sigmoid values fitted by
cross-entropy, and replays each step under any of its scene's targets. Arriving pays 1, not 10, and
the discount stands in for the cost of a step. An episode has at most 100 steps, not 5,000. The
scenes are MiniWorld's rooms, not AI2-THOR's. A state is one view, not four. The features are
ResNet-18's, not -50's, on 128 x 96 pixels, less each scene's mean; the layers above are narrower.
"""

import copy
import math
import os
import re
import signal
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np
import torch
import torch._dynamo  # else Adam loads it, and with it Triton, which crashes once Mesa is loaded
import torch.nn.functional as F
import tyro
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter

try:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
except ModuleNotFoundError:
    sys.exit("error: this script needs more packages: pip install huggingface_hub safetensors")


ALGORITHM = "navigation"
AGENT_FORMAT = 1


@dataclass(frozen=True)
class Args:
    scenes: int = 4
    """rooms, up to 4"""
    targets: int = 5
    """targets to train on in each scene, up to 100; five more are kept for the test"""
    backbone: str = "timm/resnet18.a1_in1k"
    """a ResNet of timm's: its name on the Hugging Face hub, or a .safetensors file"""
    seed: int = 1
    """seeds the targets, the weights, exploration and sampling; the rooms are always the same"""
    run_dir: str | None = None
    """a new or empty folder for the logs and the agent; None makes one under runs/"""
    total_timesteps: int = 200_000
    """steps to train for, rounded up to a multiple of num-envs"""
    num_envs: int = 32
    """episodes played side by side in a scene; an update follows each step of them all"""
    batch_size: int = 512
    """transitions in an update"""
    hidden_size: int = 128
    """units of each layer"""
    learning_rate: float = 4e-3
    """Adam's first step size; it falls linearly to 0"""
    gamma: float = 0.85
    """discount per step"""
    target_network_frequency: int = 1_000
    """steps between copies to the target network"""
    end_e: float = 0.7
    """chance of a random action from the middle of the run on; high, to visit every view"""
    eval_episodes: int = 100
    """episodes for each target in the test"""
    eval_e: float = 0.05
    """chance of a random action in the test"""


LIMITS: dict[str, Any] = dict(
    scenes=(1, 4), targets=(1, 100), end_e=(0, 1), eval_e=(0, 1), num_envs=(1, 4_096),
    batch_size=(1, 10_000), hidden_size=(1, 4_096), eval_episodes=(1, 1_000),
)  # fmt: skip
EVALUATION_FLAGS = {"seed", "eval_episodes", "eval_e"}
ACTIONS = "forward", "back", "turn left", "turn right"
LONGEST_EPISODE, UNSEEN_TARGETS = 100, 5


class Scene(NamedTuple):
    """All the views of a room. A state, or a target, is the number of a view."""

    features: Tensor  # (views, features)
    pictures: Tensor  # (views, height, width, 3), only to draw with
    moves: Tensor  # (views, actions): the view that each action leads to
    targets: Tensor  # the views to train on
    unseen_targets: Tensor


class QNetwork(nn.Module):
    """Maps views and targets of one scene, each (batch,), to logits, (batch, actions).

    Q is the sigmoid of a logit. Far from the target it is tiny, and logits keep its actions apart.
    """

    def __init__(self, scenes: list[Scene], args: Args) -> None:
        super().__init__()
        self.features, width = [scene.features for scene in scenes], args.hidden_size
        self.siamese = nn.Linear(self.features[0].shape[1], width)
        self.fusion = nn.Sequential(nn.Linear(2 * width, width), nn.LayerNorm(width), nn.ReLU())
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, len(ACTIONS)))
            for _ in scenes
        )

    def forward(self, scene: int, views: Tensor, targets: Tensor) -> Tensor:
        # Embedding every view once, and looking up the pairs, is less work than embedding a batch.
        embedded = self.siamese(self.features[scene]).relu()
        pairs = F.embedding(torch.stack([views, targets], dim=1), embedded)  # (batch, 2, width)
        return self.heads[scene](self.fusion(pairs.flatten(1)))


def td_loss(
    online: QNetwork, target: QNetwork, scene: int, batch: Tensor, goals: Tensor, gamma: float
) -> Tensor:
    views, actions, next_views = batch.T
    with torch.no_grad():
        onward = gamma * target(scene, next_views, goals).amax(dim=1).sigmoid()
        y = torch.where(next_views == goals, 1.0, onward)
    logits = online(scene, views, goals).gather(1, actions[:, None]).squeeze(1)
    return F.binary_cross_entropy_with_logits(logits, y)


@torch.no_grad()
def act(network: QNetwork, scene: int, views: Tensor, goals: Tensor, epsilon: float) -> Tensor:
    explores = torch.rand(len(views)) < epsilon
    random_actions = torch.randint(len(ACTIONS), (len(views),))
    return torch.where(explores, random_actions, network(scene, views, goals).argmax(dim=1))


def draw_goals(scene: Scene, count: int) -> Tensor:
    return scene.targets[torch.randint(len(scene.targets), (count,))]


def draw_starts(scene: Scene, goals: Tensor) -> Tensor:
    """For each goal, any other view."""
    return (goals + torch.randint(1, len(scene.moves), goals.shape)) % len(scene.moves)


def train(args: Args) -> Path:
    """Trains and tests an agent, and returns its run folder."""
    check(args)
    torch.manual_seed(args.seed)
    scenes = build_scenes(args)
    online = QNetwork(scenes, args)
    target = copy.deepcopy(online)
    optimizer = Adam(online.parameters(), fused=True)
    turns = range(0, args.total_timesteps, args.num_envs)
    # Every step is kept, as (view, action, next view), with a replay for each scene.
    replays = torch.zeros(args.scenes, len(turns) // args.scenes + 1, args.num_envs, 3).long()
    # The views, goals and ages of each scene's episodes. All start at their goals, and so are over.
    episodes = torch.zeros(args.scenes, 3, args.num_envs).long()
    series: dict[str, list[float]] = defaultdict(list)
    stored = {f"{i}.{k}": v for i, scene in enumerate(scenes) for k, v in scene._asdict().items()}
    with open_run(args, online.state_dict() | stored) as (run_dir, writer):
        for turn, before in enumerate(turns):  # the scenes take turns
            row, i = divmod(turn, args.scenes)
            scene, replay, (views, goals, ages) = scenes[i], replays[i], episodes[i]  # not copies
            over = (views == goals) | (ages == LONGEST_EPISODE)
            series["charts/episodic_length"] += ages[over & (ages > 0)].tolist()
            goals[over] = draw_goals(scene, int(over.sum()))
            views[over], ages[over] = draw_starts(scene, goals[over]), 0
            progress = before / args.total_timesteps
            epsilon = 1 + min(1, 2 * progress) * (args.end_e - 1)
            actions = act(online, i, views, goals, epsilon)
            replay[row] = torch.stack([views, actions, scene.moves[views, actions]], dim=1)
            views[:], ages[:] = scene.moves[views, actions], ages + 1

            # Where an action leads does not depend on the target, so a step can teach any of them.
            batch = replay.flatten(0, 1)[
                torch.randint((row + 1) * args.num_envs, [args.batch_size])
            ]
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
            optimizer.zero_grad()
            td_loss(online, target, i, batch, draw_goals(scene, len(batch)), args.gamma).backward()
            optimizer.step()

            step = min(before + args.num_envs, args.total_timesteps)
            if step // args.target_network_frequency > before // args.target_network_frequency:
                target.load_state_dict(online.state_dict())
            if 20 * step // args.total_timesteps > 20 * before // args.total_timesteps:
                report(writer, args, step, series)
        for name, value in evaluate(online, scenes, args, run_dir).items():
            writer.add_scalar(f"eval/{name}", value, args.total_timesteps)
    return run_dir


def shortest_paths(moves: Tensor, targets: Tensor) -> Tensor:
    """The fewest steps from each view to each target: (targets, views)."""
    steps = torch.full((len(targets), len(moves)), math.inf)
    steps[range(len(targets)), targets] = 0
    while not torch.equal(steps, fewer := steps.minimum(1 + steps[:, moves].amin(dim=2))):
        steps = fewer
    return steps


def walk(network: QNetwork, i: int, scene: Scene, goals: Tensor, epsilon: float) -> Tensor:
    """Returns the views from random starts on, (steps, episodes). An agent that arrives stays."""
    path = draw_starts(scene, goals).repeat(LONGEST_EPISODE + 1, 1)
    for t in range(LONGEST_EPISODE):
        going = path[t] != goals
        views = path[t, going]
        path[t + 1] = path[t]
        path[t + 1, going] = scene.moves[views, act(network, i, views, goals[going], epsilon)]
    return path


def evaluate(network: QNetwork, scenes: list[Scene], args: Args, run_dir: Path) -> dict[str, float]:
    results: dict[str, float] = {}
    examples = []
    print(f"evaluation, {args.eval_episodes} episodes a target; a failure counts as 100 steps:")
    for name in "trained_targets", "unseen_targets", "random_walk":
        outcomes = []
        for i, scene in enumerate(scenes):
            torch.manual_seed(args.seed + 2**31 + i)  # the random walk gets the agent's starts
            targets = scene.unseen_targets if name == "unseen_targets" else scene.targets
            which = torch.arange(len(targets)).repeat(args.eval_episodes)
            goals = targets[which]
            path = walk(network, i, scene, goals, 1.0 if name == "random_walk" else args.eval_e)
            lengths = (path[:-1] != goals).sum(dim=0)
            fewest = shortest_paths(scene.moves, targets)[which, path[0]]
            outcomes.append(torch.stack([path[-1] == goals, lengths, fewest]))
            if name == "trained_targets":
                examples.append(
                    (scene.pictures[goals[0]], scene.pictures[path[: lengths[0] + 1, 0]])
                )
        arrived, length, shortest = torch.cat(outcomes, dim=1).mean(dim=1).tolist()
        print(
            f"{name.replace('_', ' '):>16} | arrived {arrived:.1%} | {length:.1f} steps,"
            f" {length / shortest:.2f} times the shortest path of {shortest:.1f}"
        )
        results |= {f"{name}/arrived": arrived, f"{name}/path_ratio": length / shortest}
    require(os.access(run_dir, os.W_OK), f"--evaluate: cannot write paths.jpg to {run_dir}")
    draw_paths(examples).save(run_dir / "paths.jpg", quality=85)
    print(f"an episode in each scene is drawn in {run_dir / 'paths.jpg'}")
    return results


def draw_paths(episodes: list[tuple[Tensor, Tensor]]) -> Image.Image:
    """A row for each episode: its target, then up to 7 views from its start to its end."""
    height, width, _ = episodes[0][0].shape
    sheet = Image.new("RGB", (8 * (width + 2) + 10, len(episodes) * (height + 2)), "white")
    for row, (goal, views) in enumerate(episodes):
        steps = np.linspace(0, len(views) - 1, 7).round().astype(int)
        panels = {"target": goal} | {f"step {t}": views[t] for t in steps}
        for column, (label, view) in enumerate(panels.items()):
            picture = Image.fromarray(view.numpy())
            ImageDraw.Draw(picture).text((3, 1), label, stroke_width=2, stroke_fill="black")
            sheet.paste(picture, (column * (width + 2) + 10 * (column > 0), row * (height + 2)))
    return sheet


# Each room's width and depth in metres, the textures of its walls and floor, and its furniture as
# {mesh: (height, x, z)}. The grid has a point every half metre.
ROOMS: list[tuple[int, int, str, str, dict[str, tuple[float, float, float]]]] = [
    (5, 4, "drywall", "wood", {"office_desk": (0.8, 1, 0.8), "office_chair": (1, 3.5, 2.5)}),
    (4, 4, "brick_wall", "concrete", {"barrel": (1.1, 2, 2), "cone": (0.7, 3.5, 0.5)}),
    (6, 3, "wood_planks", "floor_tiles_bw", {"duckie": (0.6, 2, 1), "barrel": (1.1, 4.5, 2.5)}),
    (5, 4, "cinder_blocks", "grass", {"cone": (0.9, 1.5, 2.5), "office_chair": (1, 3.5, 1.5)}),
]
HEADINGS = (1, 0), (0, -1), (-1, 0), (0, 1)  # along (x, z); each is a left turn from the last
Pose = tuple[int, int, int]  # x and z on the grid, and the heading


def render_room(number: int) -> dict[Pose, np.ndarray]:
    """Returns the view from every pose that is clear of the walls and the furniture."""
    try:
        import pyglet

        pyglet.options["headless"] = sys.platform == "linux"  # before MiniWorld opens a window
        from miniworld import entity, miniworld, opengl
    except ImportError as error:
        raise RunError(
            f"cannot render ({error}): pip install miniworld, and on Debian or Ubuntu"
            " apt install libegl1 libgl1 libgl1-mesa-dri libglu1-mesa"
        ) from error
    width, depth, wall, floor, furniture = ROOMS[number]
    portraits = sorted(Path(entity.__file__).parent.glob("textures/portraits/*.png"))[number::4]

    class Room(miniworld.MiniWorldEnv):
        def _gen_world(self) -> None:
            self.add_rect_room(0, width, 0, depth, wall_tex=wall, floor_tex=floor)
            for mesh, (height, x, z) in furniture.items():
                self.place_entity(entity.MeshEnt(mesh, height), pos=np.array([x, 0, z]), dir=0)
            # A bare wall looks the same from many places, so a portrait hangs on each metre of it.
            hooks: list[tuple[float, float, int]] = []
            hooks += [(x + 0.5, z, way) for x in range(width) for z, way in [(0, 3), (depth, 1)]]
            hooks += [(x, z + 0.5, way) for z in range(depth) for x, way in [(0, 0), (width, 2)]]
            for (x, z, way), file in zip(hooks, portraits, strict=False):
                opengl.Texture.tex_paths[file.name] = [str(file)]
                self.entities.append(
                    entity.ImageFrame([x, 1.4, z], way * math.pi / 2, file.name, 0.7)
                )
            self.place_agent()

    views = {}
    with (
        redirect_stdout(None),
        Room(obs_width=128, obs_height=96, window_width=1, window_height=1) as room,
    ):
        for x, z, heading in product(range(1, 2 * width), range(1, 2 * depth), range(4)):
            room.agent.pos, room.agent.dir = np.array([x / 2, 0, z / 2]), heading * math.pi / 2
            if not room.intersect(room.agent, room.agent.pos, 0.2):
                views[x, z, heading] = room.render_obs()
    return views


def link_poses(poses: list[Pose]) -> Tensor:
    """Where each action leads, as a place in `poses`. A step into an obstacle goes nowhere."""
    numbers, moves = {pose: number for number, pose in enumerate(poses)}, []
    for number, (x, z, heading) in enumerate(poses):
        dx, dz = HEADINGS[heading]
        steps = [(x + dx, z + dz, heading), (x - dx, z - dz, heading)]
        turns = [(x, z, (heading + 1) % 4), (x, z, (heading - 1) % 4)]
        moves.append([numbers.get(pose, number) for pose in steps + turns])
    return torch.tensor(moves)


def build_scenes(args: Args) -> list[Scene]:
    backbone, scenes = ResNet(args.backbone, stages=4), []
    for number in range(args.scenes):
        views = render_room(number)
        print(f"scene {number + 1} has {len(views)} views", flush=True)
        pictures = np.stack(list(views.values()))
        features = torch.cat(
            [backbone(part).mean(dim=(2, 3)) for part in np.array_split(pictures, 12)]
        )
        features -= features.mean(dim=0)  # what all views share tells nothing about the place
        order = torch.randperm(len(views))
        targets = order[: args.targets], order[-UNSEEN_TARGETS:]
        scenes.append(
            Scene(
                features / features.std(), torch.tensor(pictures), link_poses(list(views)), *targets
            )
        )
    return scenes


class ResNet:
    """A frozen ResNet-18, -34 or -50 from timm's weights, up to the end of one of its 4 stages."""

    def __init__(self, backbone: str, stages: int) -> None:
        try:
            is_file = str(backbone).endswith(".safetensors")
            file = backbone if is_file else hf_hub_download(backbone, "model.safetensors")
            self.weights = {name: weights.float() for name, weights in load_file(file).items()}
        except Exception as error:  # the hub, the network and the file each have their own types
            cause = str(error).partition("\n")[0]
            raise RunError(f"--backbone: cannot load {backbone}: {cause}") from error
        pattern = rf"(layer[1-{stages}]\.\d)\.conv1\.weight"
        self.blocks = sorted(
            match[1] for key in self.weights if (match := re.fullmatch(pattern, key))
        )
        require(
            self.blocks and "conv1.weight" in self.weights,
            f"--backbone: {backbone} is no ResNet from timm",
        )

    def layer(self, x: Tensor, convolution: str, norm: str, stride: int = 1) -> Tensor:
        kernel = self.weights[f"{convolution}.weight"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = "running_mean", "running_var", "weight", "bias"
        mean, variance, scale, shift = (self.weights[f"{norm}.{part}"] for part in parts)
        return F.batch_norm(x, mean, variance, scale, shift)

    def __call__(self, pictures: np.ndarray) -> Tensor:
        """Maps uint8 (batch, height, width, 3) to (batch, channels, rows, columns)."""
        mean, spread = torch.tensor([[123.7, 116.3, 103.5], [58.4, 57.1, 57.4]])  # of ImageNet
        x = ((torch.from_numpy(pictures) - mean) / spread).permute(0, 3, 1, 2)
        x = F.max_pool2d(self.layer(x, "conv1", "bn1", stride=2).relu_(), 3, stride=2, padding=1)
        for block in self.blocks:
            stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
            strides = [1, stride, 1] if f"{block}.conv3.weight" in self.weights else [stride, 1]
            y = x
            for n, step in enumerate(strides, start=1):
                y = self.layer(
                    y.relu_() if n > 1 else y, f"{block}.conv{n}", f"{block}.bn{n}", step
                )
            if f"{block}.downsample.0.weight" in self.weights:
                x = self.layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = y.add_(x).relu_()
        return x


def evaluate_run(run_dir: str | Path, /, **changes: Any) -> dict[str, float]:
    """Needs neither MiniWorld nor the backbone: the run's views are stored with its agent."""
    args, tensors = load_agent(run_dir, changes)
    parts = [[tensors.pop(f"{i}.{name}") for name in Scene._fields] for i in range(args.scenes)]
    scenes = [Scene(*each) for each in parts]
    network = QNetwork(scenes, args)
    network.load_state_dict(tensors)
    return evaluate(network, scenes, args, Path(run_dir))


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
    """Trains an agent to walk to the place in a picture. A step is one action."""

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
