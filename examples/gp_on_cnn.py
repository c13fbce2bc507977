"""A GP layer on top of an ordinary CNN. One optimiser trains both, on the ELBO.

python examples/gp_on_cnn.py
"""

import torch
from torch import nn

from dcgp_cuda import Architecture, data, initialise

STEPS = 400

torch.manual_seed(0)
train, test = data.training_part("digits"), data.test_part("digits")
images, labels = torch.tensor(train.images) / 16, torch.tensor(train.labels)
cnn = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.GroupNorm(1, 8)
)
# The GP starts from the CNN's feature maps, as it would from images.
gp = initialise.from_data(cnn(images), classes=10, architecture=Architecture("3:1", inducing=64))
optimiser = torch.optim.Adam(
    [{"params": cnn.parameters(), "lr": 0.003}, {"params": gp.parameters(), "lr": 0.03}]
)
for _ in range(STEPS):
    rows = torch.randint(len(images), (64,))
    optimiser.zero_grad()
    (-gp.elbo(cnn(images[rows]), labels[rows], num_data=len(images))).backward()
    optimiser.step()

prediction = gp.predict(cnn(torch.tensor(test.images) / 16))
accuracy = (prediction.probs.argmax(1).numpy() == test.labels).mean()
print(f"Test accuracy: {accuracy:.2%}")
