# /// script
# requires-python = ">=3.14"
# dependencies = [
#     "torch>=2.16", "numpy>=2.6", "tyro>=1.0.17", "tensorboard>=2.22", "pillow>=13.1",
#     "huggingface_hub>=2.9", "safetensors>=0.8",
# ]
# ///
"""Active object localization with deep reinforcement learning (Caicedo and Lazebnik 2015).

A box starts as the whole image. A DQN moves and reshapes it until it holds an object of one class,
and then pulls a trigger. It sees a frozen network's features of the box, and its last 10 actions.
IoU is the area that the box shares with the best-fitting object's, over the area of their union:

    a move pays       +1 if the IoU grows, else -1
    the trigger pays  +3 if the IoU is 0.6 or more, else -3

Exploration is guided: a random action is one of those that would be paid for, if there are any.

    python localization.py
    python localization.py --data VOCdevkit/VOC2007 --class-name cat
    python localization.py --evaluate runs/NAME

Read `Search`, `td_loss` and `train` first. From `RunError` on is housekeeping. A step is one action
on one image. Departures: the features are a ResNet's third stage on 64 x 64 pixels, not AlexNet's
fc6 on 224 x 224; the Q-network is smaller, with no dropout, and has a target network and Adam; the
discount is our own; images are mirrored at random. A search ends at its first trigger and is scored
by IoU: there are no restarts, no marks on found objects, no SVM and so no average precision. It
has 40 steps. Only images with the class are used, and boxes marked difficult are left out. Without
--data, the scenes are drawn shapes and not the paper's VOC 2007.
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
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin
from xml.etree import ElementTree

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter

try:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
except ModuleNotFoundError:
    sys.exit("error: this script needs more packages: pip install huggingface_hub safetensors")


ALGORITHM = "localization"
AGENT_FORMAT = 1


@dataclass(frozen=True)
class Args:
    data: str | None = None
    """a folder in VOC format, with Annotations and JPEGImages; None draws scenes of shapes"""
    class_name: str = "disc"
    """the class to find; the drawn scenes have disc, square and triangle"""
    train_split: str = "trainval"
    """the list in ImageSets/Main to train on; with no such folder, 4 images in 5"""
    test_split: str = "test"
    """the list to test on; with no such folder, every fifth image"""
    backbone: str = "timm/resnet18.a1_in1k"
    """a ResNet of timm's: its name on the Hugging Face hub, or a .safetensors file"""
    seed: int = 1
    """seeds the weights, the drawn scenes, exploration and sampling"""
    run_dir: str | None = None
    """a new or empty folder for the logs and the agent; None makes one under runs/"""
    total_timesteps: int = 20_000
    """steps to train for, rounded up to a multiple of num-envs"""
    num_envs: int = 16
    """images searched side by side; an update follows each step of them all"""
    buffer_size: int = 20_000
    """steps that the replay holds, at 17 kB each with the default backbone and crop size"""
    batch_size: int = 96
    """transitions in an update"""
    crop_size: int = 64
    """pixels along each side of what the backbone sees"""
    hidden_size: int = 128
    """units in each of the two hidden layers"""
    learning_rate: float = 1e-3
    """Adam's first step size; it falls linearly to 0"""
    gamma: float = 0.3
    """discount per step; above 2/3, one more paid move is worth more than the trigger now"""
    target_network_frequency: int = 1_000
    """steps between copies to the target network"""
    end_e: float = 0.1
    """chance of a guided action after a third of the run; it starts at 1"""


LIMITS: dict[str, Any] = dict(
    end_e=(0, 1), num_envs=(1, 256), batch_size=(1, 10_000), crop_size=(16, 224),
    hidden_size=(1, 4_096), buffer_size=(1, 10**6),
)  # fmt: skip
EVALUATION_FLAGS = {"seed", "data", "test_split", "backbone"}

# What each move adds to (left, top, right, bottom), in widths and heights of the box. A box grows
# fatter by losing height, and taller by losing width.
MOVES = {
    "right": (0.2, 0, 0.2, 0),          "left": (-0.2, 0, -0.2, 0),
    "up": (0, -0.2, 0, -0.2),           "down": (0, 0.2, 0, 0.2),
    "bigger": (-0.1, -0.1, 0.1, 0.1),   "smaller": (0.1, 0.1, -0.1, -0.1),
    "fatter": (0, 0.1, 0, -0.1),        "taller": (0.1, 0, -0.1, 0),
}  # fmt: skip
TRIGGER, ACTIONS = len(MOVES), len(MOVES) + 1
HISTORY, LONGEST_SEARCH = 10, 40  # in steps
CONTEXT, SMALLEST_SIDE, LARGEST_SIDE = 16, 10, 640  # in pixels; a larger image is shrunk


class Scene(NamedTuple):
    image: Image.Image
    objects: np.ndarray  # (objects, 4): the true boxes, as (left, top, right, bottom)


def iou(boxes: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """For boxes (..., 4), each one's IoU with the object that it fits best."""
    boxes = boxes[..., None, :]
    sides = np.minimum(boxes[..., 2:], objects[:, 2:]) - np.maximum(boxes[..., :2], objects[:, :2])
    shared = sides.clip(min=0).prod(axis=-1)
    areas = [(each[..., 2:] - each[..., :2]).prod(axis=-1) for each in (boxes, objects)]
    return (shared / (areas[0] + areas[1] - shared)).max(axis=-1)


class Search:
    """One episode: a box on its way through an image."""

    def __init__(self, scene: Scene) -> None:
        self.image, self.objects = scene
        self.path = [np.array([0.0, 0.0, *self.image.size])]
        self.history = np.zeros((HISTORY, ACTIONS), np.float32)  # one-hot, the newest first
        self.triggered = self.over = False

    def moved_boxes(self) -> np.ndarray:
        """The box after each move, cut to the image. A move that leaves too little does nothing."""
        box = self.path[-1]
        boxes = box + np.array(list(MOVES.values())) * np.tile(box[2:] - box[:2], 2)
        boxes = boxes.clip(0, self.path[0][[2, 3, 2, 3]])
        return np.where((boxes[:, 2:] - boxes[:, :2] < SMALLEST_SIDE).any(1)[:, None], box, boxes)

    def rewards(self) -> np.ndarray:
        """What each action would pay. It takes the true boxes, so only training may ask."""
        now = iou(self.path[-1], self.objects)
        grows = iou(self.moved_boxes(), self.objects) > now + 1e-9  # more than by rounding
        return np.append(np.where(grows, 1.0, -1.0), 3.0 if now >= 0.6 else -3.0)

    def step(self, action: int) -> None:
        self.triggered = action == TRIGGER
        if not self.triggered:
            self.path.append(self.moved_boxes()[action])
        self.history = np.vstack([np.arange(ACTIONS) == action, self.history[:-1]])
        self.over = self.triggered or len(self.path) > LONGEST_SEARCH

    def crop(self, size: int) -> np.ndarray:
        left, top, right, bottom = self.path[-1] + [-CONTEXT, -CONTEXT, CONTEXT, CONTEXT]
        region = self.image.crop((left, top, right, bottom))  # black beyond the image
        return np.asarray(region.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=1.5))


def observe(searches: list[Search], backbone: ResNet, args: Args) -> Tensor:
    """States, (searches, features + 10 x 9). Unpooled features show which way to move."""
    features = backbone(np.stack([search.crop(args.crop_size) for search in searches])).flatten(1)
    histories = torch.from_numpy(np.stack([search.history for search in searches])).flatten(1)
    return torch.cat([F.layer_norm(features, features.shape[1:]), histories], dim=1)


def make_network(inputs: int, args: Args) -> nn.Sequential:
    width = args.hidden_size
    return nn.Sequential(
        nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU(),
        nn.Linear(width, width), nn.ReLU(),
        nn.Linear(width, ACTIONS),
    )  # fmt: skip


class Transition(NamedTuple):
    state: Tensor
    action: int
    reward: float
    next_state: Tensor


def td_loss(online: nn.Module, target: nn.Module, batch: list[Transition], gamma: float) -> Tensor:
    states, chosen, rewards, next_states = zip(*batch, strict=True)
    actions = torch.tensor(chosen)
    with torch.no_grad():
        next_values = target(torch.stack(next_states)).amax(dim=1) * (actions != TRIGGER)
        targets = torch.tensor(rewards) + gamma * next_values
    return F.huber_loss(online(torch.stack(states))[range(len(batch)), actions], targets)


def guided_action(rewards: np.ndarray, rng: random.Random) -> int:
    return rng.choice(np.flatnonzero(rewards > 0).tolist() or range(ACTIONS))


def new_search(scenes: list[Scene], rng: random.Random) -> Search:
    image, objects = rng.choice(scenes)
    if rng.random() < 0.5:
        image, objects = ImageOps.mirror(image), objects[:, [2, 1, 0, 3]]  # a copy
        objects[:, ::2] = image.width - objects[:, ::2]
    return Search(Scene(image, objects))


def train(args: Args) -> Path:
    """Trains and tests an agent, and returns its run folder."""
    check(args)
    scenes, test_scenes = load_scenes(args, test=False), load_scenes(args, test=True)
    print(f"{args.class_name}: {len(scenes):,} images to train on, {len(test_scenes):,} to test on")
    backbone = ResNet(args.backbone, stages=3)
    torch.manual_seed(args.seed)
    rng = random.Random(args.seed)
    searches = [new_search(scenes, rng) for _ in range(args.num_envs)]
    states = observe(searches, backbone, args)
    online = make_network(states.shape[1], args)
    target = copy.deepcopy(online)
    optimizer = Adam(online.parameters(), fused=True)
    replay = deque[Transition](maxlen=args.buffer_size)
    series: dict[str, list[float]] = defaultdict(list)
    with open_run(args, online.state_dict()) as (run_dir, writer):
        for before in range(0, args.total_timesteps, args.num_envs):
            progress = before / args.total_timesteps
            epsilon = 1 + min(1, 3 * progress) * (args.end_e - 1)
            to_store = []
            for i, greedy in enumerate(online(states).argmax(dim=1).tolist()):
                search, rewards = searches[i], searches[i].rewards()
                action = guided_action(rewards, rng) if rng.random() < epsilon else greedy
                search.step(action)
                if search.over:
                    series["charts/iou"].append(float(iou(search.path[-1], search.objects)))
                    searches[i] = new_search(scenes, rng)
                # An ended search's next state is a new search's. That does no harm after a trigger,
                # where td_loss ignores it, but a move that meets the time limit must be dropped.
                if search.triggered or not search.over:
                    to_store.append((i, action, float(rewards[action])))
            next_states = observe(searches, backbone, args)
            replay.extend(Transition(states[i], a, r, next_states[i]) for i, a, r in to_store)
            states = next_states

            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
            optimizer.zero_grad()
            loss = td_loss(online, target, rng.choices(replay, k=args.batch_size), args.gamma)
            loss.backward()
            optimizer.step()
            series["losses/td_loss"].append(loss.item())

            step = min(before + args.num_envs, args.total_timesteps)
            if step // args.target_network_frequency > before // args.target_network_frequency:
                target.load_state_dict(online.state_dict())
            if 20 * step // args.total_timesteps > 20 * before // args.total_timesteps:
                report(writer, args, step, series)
        for name, value in evaluate(online, backbone, test_scenes, args, run_dir).items():
            writer.add_scalar(f"eval/{name}", value, args.total_timesteps)
    return run_dir


@torch.inference_mode()
def evaluate(
    network: nn.Module, backbone: ResNet, scenes: list[Scene], args: Args, run_dir: Path
) -> dict[str, float]:
    """Searches each image once, greedily. A search with no trigger is a miss."""
    searches = [Search(scene) for scene in scenes]
    while going := [search for search in searches if not search.over][: args.num_envs]:
        actions = network(observe(going, backbone, args)).argmax(dim=1).tolist()
        for search, action in zip(going, actions, strict=True):
            search.step(action)
    overlaps = np.array([iou(search.path[-1], search.objects) for search in searches])
    triggered = np.array([search.triggered for search in searches])
    found, moves = (
        np.mean(triggered & (overlaps >= 0.5)),
        np.median([len(s.path) - 1 for s in searches]),
    )
    print(
        f"evaluation: {args.class_name} found (IoU 0.5 or more at the trigger) in {found:.1%} of"
        f" {len(scenes)} images | no trigger {1 - triggered.mean():.1%}"
        f" | mean last IoU {overlaps.mean():.2f} | median moves {moves:g}"
    )
    require(os.access(run_dir, os.W_OK), f"--evaluate: cannot write paths.jpg to {run_dir}")
    draw_paths(searches[:6]).save(run_dir / "paths.jpg", quality=85)
    print(f"the first searches are drawn in {run_dir / 'paths.jpg'}")
    return dict(found=float(found), iou=overlaps.mean(), moves=float(moves))


def draw_paths(searches: list[Search]) -> Image.Image:
    """The true boxes are green, the path yellow, and the last box red if the trigger was pulled."""
    sheet = Image.new("RGB", (3 * 320, 2 * 240), "white")
    for i, search in enumerate(searches):
        picture = search.image.copy()
        pen, width = ImageDraw.Draw(picture), 1 + max(picture.size) // 400
        for box in search.path:
            pen.rectangle(box.tolist(), outline="yellow", width=width)
        for box in search.objects:
            pen.rectangle(box.tolist(), outline="green", width=3 * width)
        if search.triggered:
            pen.rectangle(search.path[-1].tolist(), outline="red", width=3 * width)
        sheet.paste(ImageOps.contain(picture, (316, 236)), (i % 3 * 320 + 2, i // 3 * 240 + 2))
    return sheet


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


def load_scenes(args: Args, test: bool) -> list[Scene]:
    """The training or test images that hold the class."""
    if args.data is None:
        shapes = "disc", "square", "triangle"
        known = f"--class-name: {args.class_name!r} is not among {', '.join(shapes)}"
        require(args.class_name in shapes, f"{known}; for other classes, give --data")
        rng = np.random.default_rng([args.seed, test])
        order = sorted(shapes, key=lambda shape: shape == args.class_name)  # the wanted one last
        return [draw_scene(order, rng) for _ in range(100 if test else 1_000)]

    require(os.path.isdir(args.data), f"--data: {args.data} is not a folder")
    # Archives unpack into a folder or two of their own, as VOCdevkit/VOC2007 does.
    found = [path for up in ("", "*/", "*/*/") for path in Path(args.data).glob(f"{up}Annotations")]
    found = [path for path in found if "__MACOSX" not in path.parts]
    require(len(found) == 1, f"--data: {args.data} has {len(found)} Annotations folders, not 1")
    root = found[0].parent
    annotations = files_by_name(found[0], {".xml"})
    images = files_by_name(root / "JPEGImages", Image.registered_extensions())
    scenes, classes = [], set[str]()
    for name in read_split(root, list(annotations), args, test):
        require(name in annotations, f"--data: {name!r} is listed, but is not in {found[0]}")
        size, boxes = read_annotation(annotations[name], args.class_name, classes)
        if boxes:
            require(name in images, f"--data: the image {name} is missing from {root}/JPEGImages")
            scenes.append(read_scene(images[name], size, boxes))
    which = "test" if test else "training"
    known = f"the {which} images have {', '.join(sorted(classes)) or 'none'}"
    require(scenes, f"--class-name: there is no usable box of {args.class_name!r}; {known}")
    return scenes


def files_by_name(folder: Path, suffixes: Container[str]) -> dict[str, Path]:
    paths = sorted(folder.glob("[!.]*"))
    return {path.stem: path for path in paths if path.suffix.lower() in suffixes}


def read_split(root: Path, names: list[str], args: Args, test: bool) -> list[str]:
    flag, split = ("--test-split", args.test_split) if test else ("--train-split", args.train_split)
    lists = files_by_name(root / "ImageSets/Main", {".txt"})
    if not lists and split in (Args.train_split, Args.test_split):
        return [name for i, name in enumerate(names) if (i % 5 == 0) == (split == Args.test_split)]
    present = ", ".join(name for name in lists if "_" not in name) or "none"  # not one class's
    require(split in lists, f"{flag}: {root}/ImageSets/Main has no {split}.txt; it has {present}")
    text = lists[split].read_text("utf-8-sig", errors="replace")
    require(text.strip() and "\0" not in text, f"{flag}: {lists[split]} is empty or not UTF-8")
    # VOC's lists for one class have a mark after each name.
    return [re.sub(r"\s+(-1|0|1)$", "", line.strip()) for line in text.splitlines() if line.strip()]


def read_annotation(path: Path, class_name: str, classes: set[str]) -> tuple[tuple, list]:
    """Returns the image's stated size and the class's boxes, and adds to the `classes` seen."""
    boxes = []
    try:
        annotation = ElementTree.parse(path)
        size = tuple(
            float(annotation.findtext(f"size/{side}") or 0) for side in ("width", "height")
        )
        for entry in annotation.findall("object"):
            name = entry.findtext("name", "").strip()
            if entry.findtext("difficult", "").strip() == "1":
                classes.add(f"{name} (marked difficult)")
                continue
            classes.add(name)
            if name == class_name:
                edges = "xmin", "ymin", "xmax", "ymax"
                box = [float(entry.findtext(f"bndbox/{edge}", f"no {edge}")) for edge in edges]
                if box[2] - box[0] >= 1 and box[3] - box[1] >= 1:
                    boxes.append(box)
                else:
                    print(f"{path}: left out a box of {name} that is under a pixel in size: {box}")
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise RunError(f"--data: cannot read {path}: {error}") from error
    return size, boxes


def read_scene(path: Path, stated_size: tuple, boxes: list) -> Scene:
    try:
        with Image.open(path) as file:
            require(file.mode[0] not in "IF", f"--data: {path} has over 8 bits a pixel; convert it")
            image = ImageOps.exif_transpose(file).convert("RGB")  # upright, as a labeller saw it
    except OSError as error:
        raise RunError(f"--data: cannot read {path}: {error}") from error
    size = image.size
    require(
        stated_size in (size, (0, 0)),
        f"--data: {path} is {size[0]} x {size[1]}, but its boxes are for"
        f" {stated_size[0]:g} x {stated_size[1]:g}",
    )
    inside = all(box[0] < size[0] and box[1] < size[1] for box in boxes)
    require(inside, f"--data: a box of {path} lies outside it: {boxes}")
    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return Scene(image, np.array(boxes) * np.tile(np.divide(image.size, size), 2))


def draw_scene(shapes: list[str], rng: np.random.Generator) -> Scene:
    """Shapes of any colour on a blotchy ground. The last one, on top, is the object."""
    ground = Image.fromarray(rng.integers(90, size=(6, 8, 3), dtype=np.uint8))
    image = ground.resize((320, 240), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        size = rng.integers(60, 120, 2)
        left, top = corner = rng.integers(image.size - size)
        right, bottom = corner + size
        box, colour = (left, top, right, bottom), tuple(rng.integers(110, 256, 3).tolist())
        if shape == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        else:
            (pen.ellipse if shape == "disc" else pen.rectangle)(box, colour)
    return Scene(image, np.array([box], float))


def evaluate_run(run_dir: str | Path, /, **changes: Any) -> dict[str, float]:
    args, tensors = load_agent(run_dir, changes)
    network = make_network(tensors["0.weight"].shape[1], args)
    network.load_state_dict(tensors)
    scenes = load_scenes(args, test=True)
    return evaluate(network, ResNet(args.backbone, stages=3), scenes, args, Path(run_dir))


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
    """Trains an agent to move a box onto an object. A step is one action on one image."""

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
