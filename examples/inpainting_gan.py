"""Train a small GAN to fill a hole in images of shapes, and compare its outputs with their targets."""

import argparse
import time
from pathlib import Path

import torch
from shapes import Discriminator, compute_discriminator_loss, compute_generator_loss, render_shapes
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

import ganeval

BATCH_SIZE = 32
HOLE_SIZE = 12
ADVERSARIAL_WEIGHT = 0.01
VALIDATION_COUNT = 128


class Inpainter(nn.Module):
    """Maps inputs of shape (N, 4, 32, 32), whose last channel marks the hole, to images in [-1, 1]."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(4, 24, kernel_size=4, stride=2, padding=1),  # 16 px
            nn.LeakyReLU(0.2),
            nn.Conv2d(24, 48, kernel_size=4, stride=2, padding=1),  # 8 px
            nn.LeakyReLU(0.2),
            nn.Conv2d(48, 48, kernel_size=3, padding=2, dilation=2),
            nn.LeakyReLU(0.2),
            nn.Conv2d(48, 48, kernel_size=3, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(48, 48, kernel_size=3, padding=1),
            nn.PixelShuffle(4),  # 32 px
            nn.Tanh(),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        images, masks = inputs.split([3, 1], dim=1)
        return torch.lerp(images, self.body(inputs), masks)


def cut_holes(images: Tensor) -> Tensor:
    """Blank a random square near the centre of each image, and append its mask as a fourth channel."""
    masks = torch.zeros_like(images[:, :1])
    corners = torch.randint(4, 17, (len(images), 2)).tolist()
    for mask, (top, left) in zip(masks, corners, strict=True):
        mask[:, top : top + HOLE_SIZE, left : left + HOLE_SIZE] = 1
    return torch.cat([images * (1 - masks), masks], dim=1)


def train(steps: int, every: int, log_directory: Path) -> list[ganeval.Report]:
    """Train for `steps` steps, and evaluate every `every` steps."""
    torch.manual_seed(0)
    train_images, train_labels = render_shapes(2000)
    train_images = train_images / 127.5 - 1
    generator = Inpainter()
    discriminator = Discriminator()
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.99))
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), lr=1e-3, betas=(0.5, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(
        generator_optimizer, start_factor=1, end_factor=0.02, total_iters=steps
    )

    # Set up ganeval on fixed validation pairs. The generator receives all four channels of the inputs.
    targets = render_shapes(VALIDATION_COUNT, seed=1)[0] / 127.5 - 1
    source = ganeval.from_generator(generator, inputs=cut_holes(targets), targets=targets, value_range=(-1, 1))
    callback = ganeval.Callback(source, [ganeval.ReconstructionError()], every=every, log_dir=log_directory)

    reports = []
    for step in trange(1, steps + 1, desc="Training", unit="step", mininterval=1):
        indices = torch.randint(len(train_images), (BATCH_SIZE,))
        real = train_images[indices]
        labels = train_labels[indices]
        fake = generator(cut_holes(real))

        discriminator_optimizer.zero_grad()
        compute_discriminator_loss(discriminator, real, fake, labels).backward()
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        adversarial_loss = compute_generator_loss(discriminator, fake, labels)
        (F.l1_loss(fake, real) + ADVERSARIAL_WEIGHT * adversarial_loss).backward()
        generator_optimizer.step()
        schedule.step()

        if report := callback(step):
            reports.append(report)
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--every", type=int, default=250)
    parser.add_argument("--logdir", type=Path, default=Path("runs"))
    args = parser.parse_args()

    log_directory = args.logdir / time.strftime("inpainting-%Y%m%d-%H%M%S")
    last_report = train(args.steps, min(args.every, args.steps), log_directory)[-1]
    last_report.save(log_directory / "report")
    print(f"\n{last_report}\n\nThe report is {log_directory / 'report/report.html'}.")


if __name__ == "__main__":
    main()
