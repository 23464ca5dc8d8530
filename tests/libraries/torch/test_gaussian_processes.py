from tests.libraries.trial import assert_blamed, assert_silent

GPYTORCH = """
    import gpytorch
    import torch

    class Trend(gpytorch.means.Mean):
        def __init__(self):
            super().__init__()
            self.slope = torch.nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.slope * torch.log(x[:, 0] - (0.5 if FAULTY else -0.5))  # origin: negative

    class Process(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean, self.kernel = Trend(), gpytorch.kernels.RBFKernel()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    torch.manual_seed(0)
    x = torch.linspace(0, 1, 20)
    y = x.sin() + 0.1 * torch.randn(20)
    model = Process(x, y)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        loss = -evidence(model(x), y)
        loss.backward()
        optimizer.step()
    print(loss.item())
"""


def test_gpytorch():
    assert_silent(GPYTORCH, "torch")
    assert_blamed(GPYTORCH, "torch")
