"""Home world's rules, what each reader can tell apart, and the two-headed loss."""

import random
from collections import deque

import lstm_dqn_text as text
import pytest
import torch
from lstm_dqn_text import OBJECTS, VERBS, Args, Home, Transition


def test_a_quest_from_start_to_end():
    home = Home(random.Random(0))
    home.reset()
    home.room, home.goal = "living room", "kitchen"
    commands = "watch tv", "eat apple", "go north", "go east", "go south", "eat tv", "eat apple"
    outcomes = [home.step(*command.split())[1:3] for command in commands]
    assert [reward for reward, _ in outcomes] == [-0.01, -0.1, -0.1, -0.01, -0.01, -0.1, 1]
    assert [done for _, done in outcomes] == [False] * 6 + [True]


def test_random_play_finishes_a_tenth_of_the_quests_and_sees_every_text():
    rng = random.Random(0)
    home, finished, seen = Home(rng), 0, set()
    for _ in range(4_000):
        home.reset()
        done = time_is_up = False
        while not (done or time_is_up):
            shown, _, done, time_is_up = home.step(rng.choice(VERBS), rng.choice(OBJECTS))
            seen.add(shown)
        finished += done
    assert finished / 4_000 == pytest.approx(0.105, abs=0.015) and seen == set(text.TEXTS)


@pytest.mark.parametrize(
    ("reader", "blind"), [("lstm", False), ("bigrams", False), ("words", True)]
)
def test_only_a_bag_of_words_cannot_tell_a_need_from_its_denial(reader, blind):
    room, quests = text.DESCRIPTIONS["garden"][0], [("bored", "hungry"), ("hungry", "bored")]
    states = [text.STATES[f"{room} {text.QUEST.format(*quest)}"] for quest in quests]
    torch.manual_seed(0)
    verbs, _ = text.QNetwork(Args(reader=reader))(torch.tensor(states))
    assert torch.allclose(*verbs, atol=1e-6) == blind


def test_padding_changes_nothing():
    reader = text.MeanLSTM(5)
    assert torch.allclose(
        reader(torch.tensor([[1, 2]])), reader(torch.tensor([[1, 2, 0, 0]])), atol=1e-6
    )


@pytest.mark.parametrize(("done", "y"), [(False, 0.1 + 0.5 * (0.4 + 0.8) / 2), (True, 0.1)])
def test_both_heads_are_fitted_to_one_target(done, y):
    def network(verbs, things):
        return lambda states: (torch.tensor(verbs)[states], torch.tensor(things)[states])

    online = network([[9, 0.2], [9, 9]], [[0.7, 9], [9, 9]])
    target = network([[9, 9], [0.4, 0]], [[9, 9], [0, 0.8]])
    loss = text.td_loss(online, target, [Transition(0, 1, 0, 0.1, 1, done)], gamma=0.5)
    assert loss.item() == pytest.approx((y - 0.2) ** 2 / 2 + (y - 0.7) ** 2 / 2)


def test_a_quarter_of_a_batch_is_rewarded_once_any_step_is():
    assert text.sample(deque("a"), deque("b"), Args(), random.Random()).count("b") == 16
    assert text.sample(deque("a"), deque(), Args(), random.Random()) == ["a"] * 64


def test_quests_are_learned_and_three_are_printed(capsys):
    args = Args(reader="bigrams", total_timesteps=10_000, eval_episodes=100, hidden_size=50)
    run_dir = text.train(args)
    assert capsys.readouterr().out.count("The quest is done.") == 3
    assert text.evaluate_run(run_dir)["quests_done"] > 0.9
