"""Each task against its arithmetic, the baselines against known regrets, and the learner."""

import meta_rl
import numpy as np
import pytest
import torch
from meta_rl import RECIPES, TASKS, Args, play


def make(task, count=2_000, **changes):
    args = Args(task=task, **RECIPES.get(task, {}) | changes)
    return TASKS[task](count, args, np.random.default_rng(0)), args


@pytest.mark.parametrize(
    ("task", "regrets"), [("independent", [16.7, 5.63, 2.8]), ("correlated", [25, 5.96, 2.85])]
)
def test_the_baselines_have_their_known_regrets_on_the_agents_tasks(task, regrets):
    tasks, args = make(task, hidden_size=2)
    games = list(meta_rl.contest(meta_rl.ActorCritic(tasks, args), args))
    assert all((tasks.chances == games[0][1].chances).all() for _, tasks, _ in games)
    scores = [tasks.scores(history)["regret"] for _, tasks, history in games[1:]]
    assert scores == pytest.approx(regrets, rel=0.06)


def test_asking_once_and_then_obeying_gets_the_optimum():
    tasks, _ = make("informative")

    def policy(inputs):
        asked = inputs[:, 10] == 1
        told = np.where(asked, inputs[:, -10:].argmax(axis=1), inputs[:, :11].argmax(axis=1))
        return np.where(inputs.any(axis=1), told, 10)

    scores = tasks.scores(play(tasks, policy))
    assert scores == pytest.approx(dict(episodic_return=20.55, asks_first=1), abs=0.02)


def test_harlows_task_is_solved_by_one_look_and_not_by_a_side():
    (tasks, _), seen = make("harlow"), []

    def policy(inputs):
        seen.append(inputs)
        if len(seen) == 1:
            return np.zeros(tasks.count, int)
        stayed = seen[0][:, -1] == inputs[:, -1]
        return (stayed != (seen[1][:, 2] > 0)).astype(int)

    scores = tasks.scores(play(tasks, policy))
    assert scores["right_later"] == 1 and scores["right_first"] == pytest.approx(0.5, abs=0.04)
    tasks, _ = make("harlow")
    always_left = tasks.scores(play(tasks, lambda _: np.zeros(tasks.count, int)))
    assert always_left["right_later"] == pytest.approx(0.5, abs=0.02)


def test_an_mdp_restarts_every_ten_steps_and_pays_one_on_average():
    tasks, _ = make("mdp")
    history = play(tasks, meta_rl.random_policy(tasks, tasks.rng))
    done, in_state = history.inputs[..., 6], history.inputs[..., -10:]
    assert done.all(axis=1).nonzero()[0].tolist() == [*range(10, 100, 10)]
    assert in_state[::10, :, 0].all() and in_state[5].mean(axis=0) == pytest.approx(0.1, abs=0.03)
    assert tasks.scores(history)["episodic_return"] == pytest.approx(100, abs=1.5)


def test_a_maze_is_a_tree_and_its_second_run_is_no_easier_without_memory():
    tasks, _ = make("maze")
    assert (tasks.doors.sum(axis=(1, 2)) == 2 * 15).all() and (tasks.start != tasks.goal).all()
    links = np.tile(np.eye(16), (tasks.count, 1, 1))
    maze, cell, way = tasks.doors.nonzero()
    links[maze, cell, cell + tasks.MOVES[way]] = 1
    assert np.linalg.matrix_power(links, 15).all()
    history = play(tasks, meta_rl.random_policy(tasks, tasks.rng))
    scores = tasks.scores(history)
    assert scores["first_run"] == pytest.approx(scores["second_run"], rel=0.04)
    assert history.live.sum(axis=0).mean() == pytest.approx(
        scores["first_run"] + scores["second_run"]
    )
    assert not history.rewards[~history.live].any()


def test_advantages_by_hand():
    rewards, values = np.array([[1.0], [0], [2]]), np.array([[0.5], [1], [4]])
    result = meta_rl.advantages(rewards, values, Args(gamma=0.5, gae_lambda=0.5))
    assert result[:, 0].tolist() == [1 + 0.25 * 1 + 0.25**2 * -2, 1 + 0.25 * -2, -2]


def test_acting_step_by_step_is_the_policy_that_the_loss_sees():
    tasks, args = make("maze", count=20)
    torch.manual_seed(0)
    network = meta_rl.ActorCritic(tasks, args)
    history = play(tasks, meta_rl.recurrent_policy(network, 20, np.random.default_rng(1)))
    logits = network(torch.from_numpy(history.inputs))[0].detach().numpy()
    noise = np.random.default_rng(1).gumbel(size=logits.shape)
    assert ((logits + noise).argmax(axis=2) == history.actions).all()


def test_frozen_weights_learn_new_bandits():
    run_dir = meta_rl.train(
        Args(task="correlated", trials=10, hidden_size=16, total_timesteps=200_000)
    )
    scores = meta_rl.evaluate_run(run_dir)
    assert scores["agent"]["regret"] < scores["Thompson"]["regret"] < scores["random"]["regret"] / 2


@pytest.mark.parametrize(
    ("flag", "settings"),
    [
        ("--task", dict(task="Maze")),
        ("--arms", dict(task="correlated", arms=5)),
        ("--trials", dict(task="mdp")),
    ],
)
def test_a_setting_that_the_task_cannot_take_is_refused(flag, settings):
    with pytest.raises(meta_rl.RunError, match=flag):
        meta_rl.train(Args(**settings))
