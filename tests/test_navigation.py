"""The grid, the rendered rooms, the target-driven network, and paths that are learned."""

from itertools import product

import navigation
import numpy as np
import pytest
import torch
from navigation import Args, Scene
from pictures import write_resnet
from support import needs_egl

POSES = list(product(range(3), range(2), range(4)))


def open_floor(number):
    """In place of `render_room`: 3 x 2 points, whose views are noise."""
    rng = np.random.default_rng(number)
    return {pose: rng.integers(256, size=(16, 16, 3), dtype=np.uint8) for pose in POSES}


def test_moves_and_shortest_paths():
    moves, start = navigation.link_poses(POSES), POSES.index((0, 0, 0))
    assert [POSES[view] for view in moves[start]] == [(1, 0, 0), (0, 0, 0), (0, 0, 1), (0, 0, 3)]
    targets = torch.tensor(
        [POSES.index(pose) for pose in [(0, 0, 0), (0, 0, 2), (2, 1, 1), (2, 1, 0)]]
    )
    assert navigation.shortest_paths(moves, targets)[:, start].tolist() == [0, 2, 4, 5]


def test_a_start_is_any_view_but_the_goal():
    scene = Scene(*[torch.zeros(5)] * 5)
    assert set(navigation.draw_starts(scene, torch.full([200], 3)).tolist()) == {0, 1, 2, 4}


@needs_egl
@pytest.mark.parametrize("number", range(4))
def test_a_rooms_views_are_distinct_and_connected_and_forward_is_ahead(number):
    views = navigation.render_room(number)
    assert len({view.tobytes() for view in views.values()}) == len(views) > 105
    moves = navigation.link_poses(list(views))
    assert navigation.shortest_paths(moves, torch.tensor([0])).isfinite().all()
    # After a step forward, the view is more like the last one's middle than after a step back.
    pictures = torch.tensor(np.stack(list(views.values()))).float()
    zoomed = torch.nn.functional.interpolate(
        pictures[:, 12:-12, 16:-16].permute(0, 3, 1, 2), (96, 128)
    )
    ahead, behind = (
        (pictures[moves[:, a]] - zoomed.permute(0, 2, 3, 1)).abs().mean() for a in (0, 1)
    )
    assert ahead < 0.9 * behind


def test_arriving_pays_one_and_any_other_step_bootstraps_under_the_same_target():
    logits = torch.zeros(2, 4, requires_grad=True)

    def target(scene, views, goals):
        assert (scene, views.tolist(), goals.tolist()) == (3, [5, 6], [5, 9])
        return torch.tensor([[0.1, 0.6, 0.2, 0.3]] * 2).logit()

    batch, goals = torch.tensor([[0, 1, 5], [0, 2, 6]]), torch.tensor([5, 9])
    navigation.td_loss(lambda *_: logits, target, 3, batch, goals, gamma=0.5).backward()
    errors = [[0, 0.5 - 1, 0, 0], [0, 0, 0.5 - 0.5 * 0.6, 0]]  # Q - y
    assert torch.allclose(2 * logits.grad, torch.tensor(errors))


def test_a_scene_trains_the_shared_layers_and_its_own_head():
    scenes = [Scene(*[torch.randn(6, 3)] * 5)] * 2
    network = navigation.QNetwork(scenes, Args())
    network(1, torch.tensor([0]), torch.tensor([1])).sum().backward()
    untouched = {name for name, weights in network.named_parameters() if weights.grad is None}
    assert {name[:7] for name in untouched} == {"heads.0"}


def test_short_paths_are_learned_in_two_scenes(monkeypatch):
    monkeypatch.setattr(navigation, "render_room", open_floor)
    write_resnet()
    args = Args(
        scenes=2, backbone="resnet.safetensors", total_timesteps=40_000, batch_size=128,
        hidden_size=64, eval_episodes=10,
    )  # fmt: skip
    run_dir = navigation.train(args)
    scores = navigation.evaluate_run(run_dir)
    assert scores["trained_targets/arrived"] > 0.9
    assert scores["trained_targets/path_ratio"] < scores["random_walk/path_ratio"] / 4
    stored = torch.load(run_dir / "agent.pt")["tensors"]
    assert not torch.isin(stored["0.unseen_targets"], stored["0.targets"]).any()
