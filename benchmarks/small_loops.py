"""The cost of the guard on PyTorch loops of many small ops, as in reinforcement learning.

python benchmarks/small_loops.py [LOOP...]

`ppo` and `sac` need Stable-Baselines3, which the `libraries` extra installs.
"""

import sys

import torch
from timing import print_table, ratios
from torch import nn

import graphdbg


def perceptron(outputs):
    hidden = [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
    network = nn.Sequential(*hidden, nn.Linear(64, outputs))
    return network, torch.optim.Adam(network.parameters())


def reinforce():
    """Three episodes of 200 moves, with one update after each."""
    policy, optimizer = perceptron(2)
    for _ in range(3):
        terms = []
        for _ in range(200):
            actions = torch.distributions.Categorical(logits=policy(torch.randn(1, 4)))
            action = actions.sample()
            terms.append(-actions.log_prob(action) * action.item())
        optimizer.zero_grad()
        torch.cat(terms).mean().backward()
        optimizer.step()


def rows():
    """Thirty updates, each of which fills its 128 targets in a Python loop."""
    critic, optimizer = perceptron(51)
    for _ in range(30):
        states, targets = torch.randn(128, 4), torch.zeros(128, 51)
        with torch.no_grad():
            later, atoms = critic(states + 1).softmax(1), torch.randint(51, (128, 51))
            for row in range(128):
                targets[row].index_add_(0, atoms[row], later[row])
        optimizer.zero_grad()
        nn.functional.cross_entropy(critic(states), targets).backward()
        optimizer.step()


def ppo():
    from stable_baselines3 import PPO

    PPO("MlpPolicy", "CartPole-v1", n_steps=256, n_epochs=4, seed=0).learn(512)


def sac():
    from stable_baselines3 import SAC

    SAC("MlpPolicy", "Pendulum-v1", learning_starts=20, seed=0).learn(60)


def variants_of(loop):
    def guarded():
        with graphdbg.guard():
            loop()

    def detecting():
        with torch.autograd.set_detect_anomaly(True):
            loop()

    return {"bare": loop, "`guard()`": guarded, "`detect_anomaly`": detecting}


def main():
    torch.set_num_threads(1)
    loops = {each.__name__: each for each in (reinforce, rows, ppo, sac)}
    print_table({name: ratios(variants_of(loops[name]), 7) for name in sys.argv[1:] or loops})


if __name__ == "__main__":
    main()
